package hub

import (
	"slices"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// followID is the ID of a Feed's watch.
const followID = 1

// A Feed is one watch for a consumer in this process, on a stream and a connection of its
// own. It is for one goroutine, and outlasts a mirror that is out of order.
type Feed struct {
	stream *Stream
	bell   wake.Bell
	// taken is the last batch, and unread the part of it that Next has not returned.
	taken  *Batch
	unread []wire.Entry
}

// Follow returns a Feed that has no watch yet. It must be closed.
func (h *Hub) Follow() *Feed {
	f := &Feed{bell: wake.NewBell()}
	c := h.Connect(f.bell.Ring)
	// In a hub that is wrecked the stream is never used.
	f.stream = &Stream{shard: c.shard, conn: c}
	c.shard.locked(func() { f.stream = c.add(feedClient{f}, Options{}) })
	return f
}

type feedClient struct{ *Feed }

func (c feedClient) Send(entries []wire.Entry, _ bool) { c.unread = entries }
func (c feedClient) Abort(error)                       { c.bell.Ring() }
func (feedClient) AddWatch() string                    { return "" }
func (feedClient) RemoveWatch()                        {}

// A State is what a Feed's shard has.
type State struct {
	// Store is nil while the mirror is being seeded. Fault is set if that may take long.
	Store *mirror.Store
	Fault error
	// Now is the highest revision known to exist.
	Now, Compacted int64
	History        History
}

// A History tells the cluster's present history from those that it has replaced.
type History struct {
	// Replaced counts those, and ReplacedUpTo is the highest revision that any of them reached.
	Replaced, ReplacedUpTo int64
}

// State returns the present state.
func (f *Feed) State() State {
	sh := f.stream.shard
	sh.mu.Lock()
	defer sh.mu.Unlock()
	return State{sh.store, sh.fault, sh.now(), sh.compacted, sh.history}
}

// Bell rings when Next has something again, and when the mirror fails.
func (f *Feed) Bell() <-chan struct{} { return f.bell }

// Adopted is closed when the hub next gets a store.
func (f *Feed) Adopted() <-chan struct{} { return f.stream.shard.hub.adopted.Next() }

// CaughtUp is closed when the watch next becomes live, if not before.
func (f *Feed) CaughtUp() <-chan struct{} { return f.stream.changed.Next() }

// Watch replaces the watch with one from a revision of store. It reports whether the hub
// still has that store.
func (f *Feed) Watch(store *mirror.Store, watch wire.Create) (ok bool) {
	watch.ID = followID
	s := f.stream
	s.shard.locked(func() {
		if ok = s.shard.store == store; ok {
			s.cancel(followID)
			s.create(&watch)
		}
	})
	return ok
}

// Next returns the next response, or nil if there is none now.
func (f *Feed) Next() *wire.Payload {
	if len(f.unread) == 0 {
		if f.taken = f.stream.conn.Take(f.taken); f.taken == nil {
			return nil
		}
		f.taken.Send()
	}
	p := f.unread[0].Payload
	f.unread = f.unread[1:]
	return p
}

// Position returns a revision up to which Next has returned every event, or 0, and whether
// that is all that the hub has.
func (f *Feed) Position() (rev int64, current bool) {
	s, sh := f.stream, f.stream.shard
	sh.mu.Lock()
	defer sh.mu.Unlock()
	news := func(e wire.Entry) bool { return e.Payload.Events }
	if sh.wrecked || s.active == 0 || slices.ContainsFunc(f.unread, news) {
		return 0, false
	}
	for b := s.first; b != nil; b = b.next {
		if slices.ContainsFunc(b.entries, news) {
			return 0, false
		}
	}
	w := sh.index.At(sh.index.Find(&s.set, followID))
	return sh.positionOf(w), w.Lane() == index.Live
}

// Close ends the watch.
func (f *Feed) Close() {
	f.stream.end()
	f.stream.leave()
}
