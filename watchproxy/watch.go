package watchproxy

import (
	"fmt"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

type watchFlags uint8

const (
	flagPrevKV watchFlags = 1 << iota
	flagNoPut
	flagNoDelete
	flagFragment
	// flagNotify is progress_notify, and flagQuiet says that the watch has had no
	// event since the last round of notifications.
	flagNotify
	flagQuiet
	// flagFuture says that Next is a start revision that had not come yet, and is
	// counted in progress.future.
	flagFuture

	viewFlags = flagPrevKV | flagNoPut | flagNoDelete | flagFragment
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

// charge counts n watches more, or fewer.
func (s *stream) charge(n int64) {
	s.charged += n
	if s.limits.Used != nil {
		s.limits.Used.Add(n)
	}
}

func (s *stream) overLimit(n int64) string {
	switch l := s.limits; {
	case l.WatchesPerStream > 0 && s.charged+n > l.WatchesPerStream:
		return fmt.Sprintf("etcd_proxy: this stream has reached max_watches_per_stream (%d)", l.WatchesPerStream)
	case l.Watches > 0 && l.Used.Load()+n > l.Watches:
		return fmt.Sprintf("etcd_proxy: the proxy has reached max_watches (%d)", l.Watches)
	}
	return ""
}

// A create is a request for a watch. Its range is as stored, and its key is not
// empty.
type create struct {
	key, end  []byte
	start, id int64
	flags     watchFlags
}

// create adds a watch or queues its refusal. The hub must have a store.
func (s *stream) create(c *create) {
	h := s.hub
	cost := int64(1 + index.SizeOf(c.key, c.end)/bytesPerCharge)
	if keyspace.Inverted(c.key, c.end) {
		s.refuse(mvcc.ErrEmptyWatcherRange.Error(), reasonInvalid)
		return
	}
	if c.id != clientv3.AutoWatchID && h.index.Find(&s.set, c.id) != 0 {
		s.refuse(mvcc.ErrWatcherDuplicateID.Error(), reasonInvalid)
		return
	}
	if why := s.overLimit(cost); why != "" {
		s.refuse(why, reasonLimit)
		return
	}
	id := c.id
	for taken := id == clientv3.AutoWatchID; taken; s.nextID++ {
		id = s.nextID
		taken = h.index.Find(&s.set, id) != 0
	}

	ref, w := h.index.Add(&s.set, id, c.key, c.end)
	w.Group, w.Flags, w.Next = s.live.id, uint8(c.flags|flagQuiet), c.start
	s.charge(cost)
	s.active++
	h.watches++

	now := h.now()
	if h.created == nil || h.created.rev != now {
		h.created = &payload{rev: now, data: createdData}
	}
	s.queue(id, h.created)
	s.track(w, now)
	switch {
	case c.start == 0:
		w.Next = now + 1
	case c.start <= h.rev:
		s.park(ref, c.start)
	}
}

func (s *stream) refuse(why string, r reason) {
	s.hub.cancels[r]++
	s.queue(clientv3.InvalidWatchID, refusedPayload(s.hub.now(), why))
}

// cancel ends a watch for its client. Like etcd, it ignores an unknown ID.
func (s *stream) cancel(id int64) {
	h := s.hub
	ref := h.index.Find(&s.set, id)
	if ref == 0 {
		return
	}
	if !h.index.At(ref).Retired() {
		h.cancels[reasonClient]++
	}
	s.remove(ref)
	s.queue(id, &payload{rev: h.now(), data: canceledData})
	s.answerProgress()
}

// retire ends a watch for the proxy's own reason.
func (s *stream) retire(ref index.Ref, notice *payload, r reason) {
	s.hub.cancels[r]++
	s.queue(s.hub.index.At(ref).ID(), notice)
	s.deactivate(ref)
}

func (s *stream) remove(ref index.Ref) {
	if !s.hub.index.At(ref).Retired() {
		s.deactivate(ref)
	}
	s.charge(-1)
	s.hub.index.Remove(&s.set, ref)
}

func (s *stream) deactivate(ref index.Ref) {
	h := s.hub
	w := h.index.At(ref)
	s.untrack(w)
	s.regroup(w, s.live)
	s.charge(-int64(h.index.Size(ref) / bytesPerCharge))
	h.index.Retire(ref)
	s.active--
	h.watches--
}
