package watchproxy

import (
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

// A hub turns the mirror's revisions into responses queued on streams. It does
// no network I/O, so no client can make it wait.
//
// A watch is live, behind, or retired:
//   - a live watch has been queued every event of its own up to rev;
//   - a watch that is behind is in a group, and gets its events from history;
//   - a retired watch has been cancelled by the proxy. As on etcd, its ID stays
//     in use until the client cancels it too.
type hub struct {
	// floor is the highest revision that any client has been told of.
	floor func() int64
	// work wakes the catch-up loop, and adopted the creates that wait for a store.
	work    wake.Bell
	adopted wake.Signal

	// woken belongs to Apply.
	woken []*stream

	// mu guards the rest, and every stream's queue and watches. It is held for
	// one request, one revision, or one bounded step of catching up.
	mu sync.Mutex
	// store is nil while the mirror is being seeded.
	store *mirror.Store
	// fault is why there is no store, if the wait for one may be long.
	fault error
	// wrecked is set for good by a panic, after which the watches are not touched.
	wrecked bool
	// rev is the last revision given to live watches. Nothing before compacted
	// is read from the store, which compacts only after the hub has.
	rev, compacted int64

	index   index.Index
	streams map[*stream]struct{}
	// awaiting holds the streams whose progress reply waits for a later rev.
	awaiting map[*stream]struct{}

	// groups is indexed by index.Watch.Group; spare lists its empty places.
	groups []*group
	spare  []uint32
	// fresh and running hold the groups that are behind; see catchup.go.
	fresh, running []*group

	matcher matcher
	deck    deck
	// lastLive is the payload last given to a live watch, during Apply.
	lastLive *payload
	// created is the last acknowledgement made, which most creates share.
	created *payload

	watches, behind int64
	cancels         [len(reasonNames)]int64
}

func newHub(floor func() int64) *hub {
	return &hub{
		floor: floor, work: wake.NewBell(),
		streams: map[*stream]struct{}{}, awaiting: map[*stream]struct{}{},
		groups: []*group{nil},
	}
}

// locked runs f under the lock, and reports whether it ran to its end. A panic may
// leave a watch with half of a revision, so it wrecks the hub.
func (h *hub) locked(f func()) (ok bool) {
	defer contain.Handle(h.wreck)
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.wrecked {
		return false
	}
	// Whoever gets the lock between a panic and the call of wreck must keep out too.
	h.wrecked = true
	f()
	h.wrecked = false
	return true
}

// wreck ends every stream, and refuses all later ones.
func (h *hub) wreck(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.wrecked, h.store, h.fault = true, nil, cause
	for s := range h.streams {
		s.abort(cause)
	}
	clear(h.streams)
}

// now is the revision after which a watch "from now" starts.
func (h *hub) now() int64 { return max(h.rev, h.floor()) }

// Apply gives live watches the next revision.
func (h *hub) Apply(changes []mirror.Change) {
	h.locked(func() {
		h.rev = changes[0].Rev
		h.deliver(changes, index.Live)
		h.lastLive = nil
		for s := range h.awaiting {
			s.answerProgress()
		}
	})
	// Writers that woke under the lock would only queue for it.
	wakeAll(h.woken)
	h.woken = h.woken[:0]
}

// Compact dooms the watches that are behind rev. They are told in their turn.
func (h *hub) Compact(rev int64) {
	h.locked(func() {
		h.compacted = rev
	})
}

// Adopt goes on from a new store, whose history covers the revisions in between.
func (h *hub) Adopt(store *mirror.Store) {
	h.locked(func() {
		if store.Rev() > h.rev {
			for s := range h.streams {
				for ref, w := range s.all() {
					if w.Group == s.live.id && !w.Retired() {
						s.park(ref, h.rev+1)
					}
				}
			}
		}
		h.store, h.fault = store, nil
		h.rev, h.compacted = store.Rev(), store.Compacted()
		for s := range h.awaiting {
			s.answerProgress()
		}
		h.work.Ring()
		h.adopted.Broadcast()
	})
}

// Suspend pauses every watch. With a fault it ends their streams, so that
// clients go to a proxy that works.
func (h *hub) Suspend(fault error) {
	h.locked(func() {
		h.store = nil
		if fault != nil {
			h.fault = status.Errorf(codes.Unavailable, "etcd_proxy: %v", fault)
			for s := range h.streams {
				s.abort(h.fault)
			}
		}
	})
}

// Replace cancels every watch as compacted, the one reason after which all
// clients list again.
func (h *hub) Replace(rev int64) {
	h.locked(func() {
		h.store, h.rev, h.compacted = nil, 0, 0
		notice := compactedPayload(max(rev, 1), "etcd_proxy: the cluster was restored or replaced, so its history is not the one watched")
		for s := range h.streams {
			for ref, w := range s.all() {
				if !w.Retired() {
					s.retire(ref, notice, reasonHistoryLost)
				}
			}
			s.progress.forget()
			s.kick()
		}
		clear(h.awaiting)
	})
}

// A reason is why a watch ended, or never began.
type reason uint8

const (
	reasonClient reason = iota
	reasonStreamClosed
	reasonCompacted
	reasonHistoryLost
	reasonDenied
	reasonInvalid
	reasonLimit
)

var reasonNames = [...]string{
	reasonClient: "client", reasonStreamClosed: "stream_closed", reasonCompacted: "compacted",
	reasonHistoryLost: "history_lost", reasonDenied: "denied", reasonInvalid: "invalid", reasonLimit: "limit",
}

var _ mirror.Sink = (*hub)(nil)
