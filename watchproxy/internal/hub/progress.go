package hub

import (
	"math/rand/v2"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	// maxAsked is how many progress requests may wait. Further ones share replies.
	maxAsked = 1024
	// notifyBatch is how many watches are visited per hold of the lock.
	notifyBatch = 1024
)

// progress is what a stream needs in order to say how far it has got. A client
// resumes after the revision that it is told, so that is never one whose events
// are not all queued, nor one before a watch's start.
type progress struct {
	// floor is the highest revision that a response has had in its header.
	floor int64
	// future counts, by start revision, the watches that have flagFuture.
	future map[int64]int
	// asked counts unanswered requests, which wait for revision askedAt.
	asked   int
	askedAt int64

	// timer starts a round of notifications. It runs while notified, the number of
	// watches that want them, is not 0.
	timer    *time.Timer
	notified int
	// notifying is whether a round is under way. It has got to cursor.
	notifying bool
	cursor    int
}

// track takes note of a new watch, whose Next is the start that it asked for.
func (s *Stream) track(w *index.Watch, now int64) {
	p := &s.progress
	p.floor = max(p.floor, now)
	if w.Next > s.shard.head {
		if p.future == nil {
			p.future = map[int64]int{}
		}
		p.future[w.Next]++
		w.Flags |= uint8(flagFuture)
	}
	if wire.Flags(w.Flags)&wire.Notify != 0 {
		if p.notified++; p.timer == nil {
			s.scheduleRound()
		}
	}
}

func (s *Stream) untrack(w *index.Watch) {
	s.advance(w, 0)
	if wire.Flags(w.Flags)&wire.Notify != 0 {
		s.progress.notified--
	}
}

// advance sets the first revision that a watch may still be given.
func (s *Stream) advance(w *index.Watch, next int64) {
	if p := &s.progress; wire.Flags(w.Flags)&flagFuture != 0 && next != w.Next {
		w.Flags &^= uint8(flagFuture)
		if p.future[w.Next]--; p.future[w.Next] <= 0 {
			delete(p.future, w.Next)
		}
	}
	w.Next = next
}

// startsAfter reports whether a watch asked to start after rev, which is not
// before the shard's. It forgets the starts that it finds to have come.
func (s *Stream) startsAfter(rev int64) bool {
	for start := range s.progress.future {
		if start > rev {
			return true
		}
		if start <= s.shard.rev {
			delete(s.progress.future, start)
		}
	}
	return false
}

// requestProgress drops the request, like etcd, if the stream has no watch, or has one
// that has yet to start.
func (s *Stream) requestProgress() {
	p, now := &s.progress, s.shard.now()
	if s.active == 0 || s.startsAfter(now) {
		return
	}
	p.asked, p.askedAt = min(p.asked+1, maxAsked), now
	s.answerProgress()
}

// answerProgress replies once it truthfully can: unlike etcd, it keeps requests
// while a watch catches up. A watch created in the meantime voids them only if
// the reply would make it resume before its start.
func (s *Stream) answerProgress() {
	sh, p := s.shard, &s.progress
	if p.asked == 0 || s.closed {
		return
	}
	if sh.rev < max(p.askedAt, p.floor) {
		if sh.awaiting == nil {
			sh.awaiting = map[*Stream]struct{}{}
		}
		sh.awaiting[s] = struct{}{}
		return
	}
	if s.behind > 0 {
		return
	}
	if s.active > 0 && !s.startsAfter(sh.rev+1) {
		reply := wire.Progress(sh.rev)
		for range p.asked {
			s.queue(clientv3.InvalidWatchID, reply)
		}
		s.kick()
	}
	p.asked = 0
}

// callAwaiting has answerDue look at every stream that waits for a revision.
func (sh *shard) callAwaiting() { sh.due, sh.awaiting = sh.awaiting, nil }

// answerDue reports whether it has got through them.
func (sh *shard) answerDue() bool {
	for s := range sh.due {
		if !sh.spend() {
			return false
		}
		delete(sh.due, s)
		s.answerProgress()
	}
	sh.due = nil
	return true
}

// Bookmark tells a stream that is about to end where to resume, so that a quiet
// watch does not come back at a revision that has since been compacted.
func (s *Stream) Bookmark() {
	sh := s.shard
	sh.locked(func() {
		if s.active > 0 && s.behind == 0 && sh.rev >= s.progress.floor && !s.startsAfter(sh.rev+1) {
			s.queue(clientv3.InvalidWatchID, wire.Progress(sh.rev))
		}
	})
}

// scheduleRound spreads streams' rounds, as clients tend to connect together.
func (s *Stream) scheduleRound() {
	interval := s.options.Value().ProgressInterval
	wait := interval + rand.N(interval/10+1)
	s.progress.timer = contain.After(wait, func() { s.shard.locked(s.startRound) })
}

func (s *Stream) startRound() {
	p := &s.progress
	p.timer = nil
	if s.closed || p.notified == 0 {
		return
	}
	s.scheduleRound()
	if !p.notifying {
		p.notifying, p.cursor = true, 0
		s.kick()
	}
}

// notifySome goes on with the round, at the pace at which the client reads.
func (s *Stream) notifySome() {
	sh, p := s.shard, &s.progress
	if !p.notifying || s.closed || s.full() {
		return
	}
	notice := wire.Progress(sh.rev)
	for _, w := range sh.index.Walk(&s.set, p.cursor, p.cursor+notifyBatch) {
		sh.budget--
		flags := wire.Flags(w.Flags)
		started := w.Next <= sh.rev || w.Next == sh.rev+1 && flags&flagFuture == 0
		if flags&wire.Notify != 0 && flags&flagQuiet != 0 && started && w.Lane() == index.Live && !w.Retired() {
			s.queue(w.ID(), notice)
		}
		w.Flags |= uint8(flagQuiet)
	}
	p.cursor += notifyBatch
	p.notifying = p.cursor < s.set.Buckets()
}
