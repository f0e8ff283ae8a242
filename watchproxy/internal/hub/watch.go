package hub

import (
	"fmt"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	// flagQuiet says that the watch has had no event since the last round of
	// notifications.
	flagQuiet wire.Flags = 1 << (7 - iota)
	// flagFuture says that Next is a start revision that had not come yet, and is
	// counted in progress.future.
	flagFuture

	viewFlags = wire.PrevKV | wire.NoPut | wire.NoDelete | wire.Fragment
)

// bytesPerCharge makes a watch count once more for each such amount of key and
// end, so that a limit on watches is a limit on memory.
const bytesPerCharge = 1024

// Limits bound the watches of streams. A zero limit is no limit.
type Limits struct {
	// Watches bounds all the streams that share Used, which may be nil if it is 0.
	Watches          int64
	Used             *atomic.Int64
	WatchesPerStream int64
}

// charge counts n watches more, or fewer, and returns the count of all that share Used.
func (s *Stream) charge(n int64) (used int64) {
	if s.charged += n; s.options.Value().Limits.Used == nil {
		return 0
	}
	return s.options.Value().Limits.Used.Add(n)
}

// admit charges for a watch, or says which limit it would pass.
func (s *Stream) admit(n int64) (refusal string) {
	switch l, used := s.options.Value().Limits, s.charge(n); {
	case l.WatchesPerStream > 0 && s.charged > l.WatchesPerStream:
		refusal = fmt.Sprintf("etcd_proxy: this stream has reached max_watches_per_stream (%d)", l.WatchesPerStream)
	case l.Watches > 0 && used > l.Watches:
		refusal = fmt.Sprintf("etcd_proxy: the proxy has reached max_watches (%d)", l.Watches)
	default:
		refusal = s.client.AddWatch()
	}
	if refusal != "" {
		s.charge(-n)
	}
	return refusal
}

// create needs a store.
func (s *Stream) create(c *wire.Create) (id int64, created bool) {
	sh := s.shard
	if keyspace.Inverted(c.Key, c.End) {
		s.refuse(mvcc.ErrEmptyWatcherRange.Error(), ReasonInvalid)
		return 0, false
	}
	if c.ID != clientv3.AutoWatchID && sh.index.Find(&s.set, c.ID) != 0 {
		s.refuse(mvcc.ErrWatcherDuplicateID.Error(), ReasonInvalid)
		return 0, false
	}
	if !sh.store.Covers(c.Key, c.End) {
		s.refuse(outside, reasonOutside)
		return 0, false
	}
	if why := s.admit(int64(1 + index.SizeOf(c.Key, c.End)/bytesPerCharge)); why != "" {
		s.refuse(why, reasonLimit)
		return 0, false
	}
	id = c.ID
	for taken := id == clientv3.AutoWatchID; taken; s.nextID++ {
		id = s.nextID
		taken = sh.index.Find(&s.set, id) != 0
	}

	ref, w := sh.index.Add(&s.set, id, c.Key, c.End)
	w.Stream, w.Flags, w.Next = s.number, uint8(c.Flags|flagQuiet), c.Start
	s.active++

	now := sh.now()
	if sh.created.Rev != now {
		sh.created = wire.Created(now)
	}
	s.queue(id, sh.created)
	s.track(w, now)
	switch {
	case c.Start == 0:
		w.Next = now + 1
	case c.Start < sh.compacted:
		s.retire(ref, wire.Compacted(sh.compacted, ""), reasonCompacted)
	case c.Start <= sh.head:
		sh.setAside(ref, c.Start)
		sh.place(ref)
	}
	return id, true
}

func (s *Stream) refuse(why string, r Reason) {
	s.shard.cancels[r]++
	s.queue(clientv3.InvalidWatchID, wire.Refused(s.shard.now(), why))
}

func (s *Stream) cancel(id int64) {
	sh := s.shard
	ref := sh.index.Find(&s.set, id)
	if ref == 0 {
		return
	}
	if !sh.index.At(ref).Retired() {
		sh.cancels[reasonClient]++
	}
	s.remove(ref)
	s.queue(id, wire.Canceled(sh.now()))
	s.answerProgress()
}

// retire ends a watch for the proxy's own reason.
func (s *Stream) retire(ref index.Ref, notice *wire.Payload, r Reason) {
	if !s.closed {
		s.shard.cancels[r]++
	}
	s.queue(s.shard.index.At(ref).ID(), notice)
	s.deactivate(ref)
	s.answerProgress()
	s.kick()
}

func (s *Stream) remove(ref index.Ref) {
	if !s.shard.index.At(ref).Retired() {
		s.deactivate(ref)
	}
	s.charge(-1)
	s.shard.index.Remove(&s.set, ref)
}

func (s *Stream) deactivate(ref index.Ref) {
	ix := &s.shard.index
	w := ix.At(ref)
	s.untrack(w)
	if w.Lane() != index.Live {
		s.behind--
	}
	if extra := ix.Size(ref) / bytesPerCharge; extra > 0 {
		s.charge(-int64(extra))
	}
	ix.Retire(ref)
	s.active--
	s.client.RemoveWatch()
}

// positionOf is the last revision up to which a watch has been queued its events.
func (sh *shard) positionOf(w *index.Watch) int64 {
	switch w.Lane() {
	case index.Live:
		return sh.rev
	case index.Aside:
		return w.Next - 1
	default:
		return max(w.Next, sh.ride(w.Lane()).at) - 1
	}
}
