package watchproxy

import (
	"math/rand/v2"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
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
	// floor is the highest revision at which a watch was acknowledged.
	floor int64
	// future counts, by start revision, the watches that have flagFuture.
	future map[int64]int
	// asked counts unanswered requests, which wait for revision askedAt.
	asked   int
	askedAt int64

	// interval is between rounds of notifications; timer runs while notified,
	// the number of watches that want them, is not 0.
	interval time.Duration
	timer    *time.Timer
	notified int
	// notifying is whether a round is under way. It has got to cursor.
	notifying bool
	cursor    int
}

// forget drops the revisions of a history that is void.
func (p *progress) forget() { p.floor, p.asked, p.askedAt = 0, 0, 0 }

func (p *progress) stop() {
	if p.timer != nil {
		p.timer.Stop()
	}
}

// track takes note of a new watch, whose Next is the start that it asked for.
func (s *stream) track(w *index.Watch, now int64) {
	p := &s.progress
	p.floor = now
	if w.Next > s.hub.rev {
		if p.future == nil {
			p.future = map[int64]int{}
		}
		p.future[w.Next]++
		w.Flags |= uint8(flagFuture)
	}
	if watchFlags(w.Flags)&flagNotify != 0 {
		if p.notified++; p.timer == nil {
			s.scheduleRound()
		}
	}
}

func (s *stream) untrack(w *index.Watch) {
	s.advance(w, 0)
	if watchFlags(w.Flags)&flagNotify != 0 {
		s.progress.notified--
	}
}

// advance sets the first revision that a watch may still be given.
func (s *stream) advance(w *index.Watch, next int64) {
	if p := &s.progress; watchFlags(w.Flags)&flagFuture != 0 && next != w.Next {
		w.Flags &^= uint8(flagFuture)
		if p.future[w.Next]--; p.future[w.Next] <= 0 {
			delete(p.future, w.Next)
		}
	}
	w.Next = next
}

// startsAfter reports whether a watch asked to start after rev, which is not
// before the hub's. It forgets the starts that it finds to have come.
func (s *stream) startsAfter(rev int64) bool {
	for start := range s.progress.future {
		if start > rev {
			return true
		}
		if start <= s.hub.rev {
			delete(s.progress.future, start)
		}
	}
	return false
}

// requestProgress asks for one reply for the whole stream. Like etcd, it drops
// the request if the stream has no watch, or has one that has yet to start.
func (s *stream) requestProgress() {
	p, now := &s.progress, s.hub.now()
	if s.active == 0 || s.startsAfter(now) {
		return
	}
	p.asked, p.askedAt = min(p.asked+1, maxAsked), now
	s.answerProgress()
}

// answerProgress replies once it truthfully can: unlike etcd, it keeps requests
// while a watch catches up. A watch created in the meantime voids them only if
// the reply would make it resume before its start.
func (s *stream) answerProgress() {
	h, p := s.hub, &s.progress
	if p.asked == 0 || s.closed {
		return
	}
	if h.rev < max(p.askedAt, p.floor) {
		h.awaiting[s] = struct{}{}
		return
	}
	delete(h.awaiting, s)
	if s.behind > 0 {
		return
	}
	if s.active > 0 && !s.startsAfter(h.rev+1) {
		reply := &payload{rev: h.rev}
		for range p.asked {
			s.queue(clientv3.InvalidWatchID, reply)
		}
		s.kick()
	}
	p.asked = 0
}

// bookmark tells a stream that is about to end where to resume, so that a quiet
// watch does not come back at a revision that has since been compacted.
func (s *stream) bookmark() {
	h := s.hub
	h.locked(func() {
		if p := &s.progress; s.active > 0 && s.behind == 0 && h.rev >= p.floor && !s.startsAfter(h.rev+1) {
			s.queue(clientv3.InvalidWatchID, &payload{rev: h.rev})
		}
	})
}

// scheduleRound spreads streams' rounds, as clients tend to connect together.
func (s *stream) scheduleRound() {
	p := &s.progress
	p.timer = contain.After(p.interval+rand.N(p.interval/10+1), func() { s.hub.locked(s.startRound) })
}

func (s *stream) startRound() {
	p := &s.progress
	if p.timer = nil; s.closed || p.notified == 0 {
		return
	}
	s.scheduleRound()
	if !p.notifying {
		p.notifying, p.cursor = true, 0
		s.kick()
	}
}

// notifySome goes on with the round, at the pace at which the client reads.
func (s *stream) notifySome() {
	h, p := s.hub, &s.progress
	if !p.notifying || s.closed {
		return
	}
	notice := &payload{rev: h.rev}
	for _, w := range h.index.Walk(&s.set, p.cursor, p.cursor+notifyBatch) {
		flags := watchFlags(w.Flags)
		started := w.Next <= h.rev || w.Next == h.rev+1 && flags&flagFuture == 0
		if flags&flagNotify != 0 && flags&flagQuiet != 0 && started && w.Group == s.live.id && !w.Retired() {
			s.queue(w.ID(), notice)
		}
		w.Flags |= uint8(flagQuiet)
	}
	p.cursor += notifyBatch
	p.notifying = p.cursor < s.set.Buckets()
}
