package hub

import (
	"bytes"
	"context"
	"time"
	"unique"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// A Client is the other end of a stream.
type Client interface {
	// Send must not keep the slice. othersWait says that other streams of the connection
	// had something to send when these entries were taken.
	Send(entries []wire.Entry, othersWait bool)
	// Abort ends the stream from outside. It is called under a lock, and must not block.
	Abort(error)
	// AddWatch counts a watch until RemoveWatch, or says why the client may not have it. They
	// too are called under a lock.
	AddWatch() (refusal string)
	RemoveWatch()
}

// Options are a stream's settings.
type Options struct {
	// Strip is how many bytes are taken off the front of each key that is sent.
	Strip  int
	Limits Limits
	// ProgressInterval is between notifications to a quiet watch that wants them.
	ProgressInterval time.Duration
	// Joins lets one entry hold several revisions.
	Joins bool
}

// A Stream is one client's watches and the responses that wait for it. All but its first
// block of fields is guarded by its shard's lock.
type Stream struct {
	// options are shared with the streams that have the same, which is most.
	options unique.Handle[Options]
	shard   *shard
	conn    *Conn
	client  Client
	// changed tells that a batch has been sent, or that the last watch has caught up.
	changed wake.Signal

	// set finds the stream's watches by their IDs.
	set index.Set
	// active counts the watches that are not retired, behind those not live, and
	// charged what all count for against the limits.
	active, behind, charged int64
	nextID                  int64

	outbox
	// taking is the last pass, in each lane, whose revision the stream has begun to take.
	taking [index.Aside]uint64
	// stalled are the watches that were set aside because the stream was full.
	stalled refs
	// resuming is whether it is in its shard's list of that name, and replayed whether it
	// is among those that each lane's ride has touched. Whoever drops a list clears its flag.
	resuming bool
	replayed [index.Aside]bool
	// number never changes. It stands here to fill the word, so that a Stream fits in 288 bytes.
	number uint32

	progress progress
}

// Create adds a watch or queues its refusal. The range is as stored, and its key is not
// empty. Like the other requests, it waits for a store, and for the client to have read
// enough of its replies; and its reply may wait for Flush.
func (s *Stream) Create(ctx context.Context, c *wire.Create) (id int64, created bool, err error) {
	err = s.request(ctx, func() { id, created = s.create(c) })
	return id, created, err
}

// RangeOf returns a copy of a watch's range, unless the watch has ended.
func (s *Stream) RangeOf(id int64) (key, end []byte, active bool) {
	s.withActive(id, func(ref index.Ref) {
		key, end = s.shard.index.Range(ref)
		key, end, active = bytes.Clone(key), bytes.Clone(end), true
	})
	return key, end, active
}

// End cancels a watch that its client has not asked to cancel, and tells it why. It does not wait.
func (s *Stream) End(id int64, why string, r Reason) {
	s.withActive(id, func(ref index.Ref) { s.retire(ref, wire.Ended(s.shard.now(), why), r) })
}

func (s *Stream) withActive(id int64, f func(index.Ref)) {
	sh := s.shard
	sh.locked(func() {
		ref := sh.index.Find(&s.set, id)
		if ref != 0 && !s.closed && !sh.index.At(ref).Retired() {
			f(ref)
		}
	})
}

// Refuse answers a create with why it makes no watch.
func (s *Stream) Refuse(ctx context.Context, why string, r Reason) error {
	return s.request(ctx, func() { s.refuse(why, r) })
}

// Cancel ends a watch for its client. Like etcd, it ignores an unknown ID.
func (s *Stream) Cancel(ctx context.Context, id int64) error {
	return s.request(ctx, func() { s.cancel(id) })
}

// RequestProgress asks for one reply for the whole stream.
func (s *Stream) RequestProgress(ctx context.Context) error {
	return s.request(ctx, s.requestProgress)
}

func (s *Stream) request(ctx context.Context, f func()) error {
	sh := s.shard
	for {
		var next <-chan struct{}
		ok := sh.locked(func() {
			switch {
			case sh.store == nil:
				next = sh.hub.adopted.Next()
			case s.pending >= requestLimit:
				next = s.changed.Next()
			default:
				f()
				return
			}
			s.kick()
		})
		if !ok {
			return contain.ErrPanic
		} else if next == nil {
			return nil
		}
		select {
		case <-next:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Flush has what is queued sent.
func (s *Stream) Flush() { s.shard.locked(s.kick) }

// Close removes the stream's watches. What was queued is still sent, and Close returns
// when that is done, so its client must not block for long.
func (s *Stream) Close() {
	s.end()
	sh := s.shard
	_ = s.changed.Until(context.Background(), func() bool {
		sh.mu.Lock()
		defer sh.mu.Unlock()
		return !s.sending && (!s.ready || sh.wrecked)
	})
	s.leave()
}

// leave comes last, as only a stream that its shard lists is told of a wreck.
func (s *Stream) leave() {
	sh := s.shard
	sh.locked(func() {
		if sh.streams[s.number] == s {
			sh.streams[s.number], sh.spare = nil, append(sh.spare, s.number)
		}
	})
}

// forgetHistory drops all that the stream has of a history that is void, but its responses.
func (s *Stream) forgetHistory() {
	s.progress.floor, s.progress.asked, s.progress.askedAt = 0, 0, 0
	s.stalled, s.resuming, s.replayed = nil, false, [index.Aside]bool{}
	s.kick()
}

func (s *Stream) end() {
	sh := s.shard
	sh.locked(func() {
		s.closed, s.stalled = true, nil
		if s.progress.timer != nil {
			s.progress.timer.Stop()
		}
		delete(sh.awaiting, s)
		s.kick()
		sh.cancels[reasonStreamClosed] += s.active
	})
	from := 0
	sh.inSteps(func() (errand, bool) {
		for ref := range sh.index.Walk(&s.set, from, from+sh.budget) {
			s.remove(ref)
		}
		from += sh.budget
		return nil, s.set.Len() == 0
	})
}
