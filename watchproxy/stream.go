package watchproxy

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

const (
	// bufferLimit is how many bytes may wait for one stream before its watches
	// fall behind. One revision can take a stream past it.
	bufferLimit = 1 << 20
	// requestLimit is where a stream's requests stop being read. It is higher, so
	// that a long replay does not keep a cancel waiting.
	requestLimit = 2 * bufferLimit
	// entryCost is charged for each response on top of its data.
	entryCost = 64
	// closeBatch is how many watches a closing stream removes per hold of the lock.
	closeBatch = 4096
)

// An entry is a queued response.
type entry struct {
	id      int64
	payload *payload
	// taped, unless nil, is sent in place of the payload's data. It is the part of
	// a tape that ends with that data.
	taped []byte
}

func (e entry) data() []byte {
	if e.taped != nil {
		return e.taped
	}
	return e.payload.data
}

// queues holds the memory of queues, which an idle stream does not keep.
var queues = sync.Pool{New: func() any { return new([]entry) }}

// A stream is one client's watches and the responses that wait for it. All but
// its first block of fields is guarded by the hub's lock.
type stream struct {
	hub       *hub
	namespace keyspace.Namespace
	limits    Limits
	// joins lets one entry hold several revisions.
	joins bool
	// connection is the same for streams that share one.
	connection uint64
	// wake must have take called until it returns nil. It must not block.
	wake func()
	// abort ends the stream from outside. It must not block.
	abort func(error)
	// room tells of a fall in pending, and of the end of draining.
	room wake.Signal

	set index.Set
	// active counts the watches that are not retired, behind those not live, and
	// charged what all count for against the limits.
	active, behind, charged int64
	nextID                  int64
	// live is the group of the live watches. open takes the next to fall behind.
	live, open *group

	entries *[]entry
	// pending is the cost of entries, and of those taken and not yet written.
	pending, taken int
	// draining is true from a call of wake until take returns nil.
	draining bool
	closed   bool

	progress progress
}

func (h *hub) open(s *stream) (err error) {
	err = contain.ErrPanic
	h.locked(func() {
		if h.fault == nil {
			h.add(s)
		}
		err = h.fault
	})
	return err
}

func (h *hub) add(s *stream) {
	s.hub = h
	s.live = h.newGroup(s)
	h.streams[s] = struct{}{}
}

func (s *stream) all() iter.Seq2[index.Ref, *index.Watch] {
	return s.hub.index.Walk(&s.set, 0, s.set.Buckets())
}

func (s *stream) full() bool { return s.pending >= bufferLimit }

// queue adds a response. It is not sent before the next kick.
func (s *stream) queue(id int64, p *payload) {
	if s.closed {
		return
	}
	if s.entries == nil {
		s.entries = queues.Get().(*[]entry)
	}
	*s.entries = append(*s.entries, entry{id: id, payload: p})
	s.pending += entryCost + len(p.data)
}

func (s *stream) queued() int {
	if s.entries == nil {
		return 0
	}
	return len(*s.entries)
}

func (s *stream) kick() {
	if !s.draining && (s.entries != nil || s.progress.notifying && !s.closed) {
		s.draining = true
		s.wake()
	}
}

// kickLater is kick for whoever calls wakeAll once it has let go of the lock.
func (s *stream) kickLater() {
	if !s.draining && s.entries != nil {
		s.draining = true
		s.hub.woken = append(s.hub.woken, s)
	}
}

// wakeAll wakes each connection's streams together, so that their responses
// share a write to its socket.
func wakeAll(streams []*stream) {
	slices.SortFunc(streams, func(a, b *stream) int { return cmp.Compare(a.connection, b.connection) })
	for _, s := range streams {
		s.wake()
	}
	clear(streams)
}

// flush has what is queued sent.
func (s *stream) flush() {
	s.hub.locked(s.kick)
}

// take returns the queued responses in exchange for the last ones, which must
// have been written. It returns nil when there are none.
func (s *stream) take(written *[]entry) *[]entry {
	if written != nil {
		clear(*written)
		*written = (*written)[:0]
		queues.Put(written)
	}
	defer s.room.Broadcast()
	h := s.hub
	var next *[]entry
	for again := true; again; {
		ok := h.locked(func() {
			s.pending -= s.taken
			if s.behind > 0 && !s.full() {
				h.work.Ring()
			}
			s.notifySome()
			next = s.entries
			s.entries, s.taken = nil, s.pending
			s.draining = next != nil || s.progress.notifying && !s.closed
			again = next == nil && s.draining
		})
		if !ok {
			s.discard()
			return nil
		}
	}
	return next
}

// discard drops what is queued, for a stream whose drainer is done.
func (s *stream) discard() {
	s.hub.mu.Lock()
	defer s.hub.mu.Unlock()
	s.closed, s.entries, s.draining = true, nil, false
}

// await waits for a condition on the stream's state.
func (s *stream) await(ctx context.Context, done func() bool) error {
	return s.room.Until(ctx, func() bool {
		s.hub.mu.Lock()
		defer s.hub.mu.Unlock()
		s.kick()
		return done()
	})
}

// close removes the stream's watches. What was queued is still sent, and close
// returns when that is done; whoever drains must not block for long.
func (s *stream) close() {
	h := s.hub
	more := h.locked(func() {
		s.closed = true
		s.progress.stop()
		delete(h.awaiting, s)
		delete(h.streams, s)
		h.cancels[reasonStreamClosed] += s.active
	})
	// Others get their turn between batches.
	for from, left := 0, true; more && left; from += closeBatch {
		more = h.locked(func() {
			for ref := range h.index.Walk(&s.set, from, from+closeBatch) {
				s.remove(ref)
			}
			if left = s.set.Len() > 0; !left {
				h.dropGroup(s.live)
				h.index.Trim()
			}
		})
	}
	_ = s.await(context.Background(), func() bool { return !s.draining })
}
