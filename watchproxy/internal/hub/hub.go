package hub

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// A Hub is a mirror's Sink, and the watches on it.
type Hub struct {
	// floor is the highest revision that any client has been told of.
	floor  func() int64
	ring   ring
	large  largeRevisions
	shards []*shard
	// connected counts connections, which go to the shards in turn.
	connected atomic.Uint64
	// adopted tells of a store, once every shard has it.
	adopted wake.Signal
	wrecked sync.Once
	// fault is nil until Wreck.
	fault atomic.Pointer[error]
}

var _ mirror.Sink = (*Hub)(nil)

// New returns a Hub that has no store yet.
func New(shards int, floor func() int64) *Hub {
	h := &Hub{floor: floor}
	for range shards {
		h.shards = append(h.shards, newShard(h))
	}
	return h
}

// Run serves the watches that are behind until ctx ends.
func (h *Hub) Run(ctx context.Context) {
	var running contain.Group
	defer running.Wait()
	for _, sh := range h.shards {
		running.Go(func() {
			defer contain.Handle(h.Wreck)
			sh.catchUp(ctx)
		})
	}
}

// Wreck ends every stream, and refuses all later ones.
func (h *Hub) Wreck(cause error) {
	h.wrecked.Do(func() {
		h.fault.Store(&cause)
		for _, sh := range h.shards {
			sh.wreck(cause)
		}
	})
}

// Fault is nil unless the hub has been wrecked.
func (h *Hub) Fault() error {
	if cause := h.fault.Load(); cause != nil {
		return fmt.Errorf("watches are not served until Caddy restarts: %s", status.Convert(*cause).Message())
	}
	return nil
}

// Apply gives live watches the next revision. Most revisions take one step in each shard,
// for which no goroutine is worth waking. Shards that need more go on side by side.
func (h *Hub) Apply(changes []mirror.Change) {
	h.ring.add(changes)
	revision := h.large.of(changes)
	var busy *contain.Group
	for _, sh := range h.shards {
		step := func() (errand, bool) { return sh.fanOut(changes, revision) }
		if sh.step(step) {
			continue
		}
		if busy == nil {
			busy = new(contain.Group)
			defer busy.Wait()
		}
		busy.Go(func() { sh.inSteps(step) })
	}
}

// Advance lets live watches pass revisions that have no changes.
func (h *Hub) Advance(rev int64) {
	for _, sh := range h.shards {
		sh.locked(func() {
			sh.rev, sh.head = rev, rev
			sh.callAwaiting()
		})
		sh.inSteps(func() (errand, bool) { return nil, sh.answerDue() })
	}
}

// Compact dooms the watches that are behind rev. They are told in their turn.
func (h *Hub) Compact(rev int64) {
	for _, sh := range h.shards {
		sh.locked(func() { sh.compacted = rev })
	}
}

// Adopt goes on from a new store.
func (h *Hub) Adopt(store *mirror.Store) {
	h.Suspend(nil)
	h.ring.clear()
	h.large.clear()
	for _, sh := range h.shards {
		var missed int64
		var prefix string
		sh.locked(func() { missed, prefix = sh.rev+1, sh.prefix })
		if prefix != store.Prefix() {
			sh.retireOutside(store)
		}
		if missed <= store.Rev() {
			sh.eachWatch(func(ref index.Ref, w *index.Watch) {
				if w.Lane() == index.Live && w.Next <= store.Rev() {
					sh.setAside(ref, missed)
					sh.unplaced.push(ref)
				}
			})
		}
		sh.locked(func() { sh.adopt(store) })
		sh.inSteps(func() (errand, bool) { return nil, sh.answerDue() })
	}
	h.adopted.Broadcast()
}

// Suspend pauses every watch. With a fault it ends their streams, so that
// clients go to a proxy that works.
func (h *Hub) Suspend(fault error) {
	if fault != nil {
		fault = status.Errorf(codes.Unavailable, "etcd_proxy: %v", fault)
	}
	for _, sh := range h.shards {
		sh.locked(func() {
			sh.store = nil
			if fault != nil {
				sh.fault = fault
			}
		})
		if fault != nil {
			sh.eachStream(func(s *Stream) { s.client.Abort(fault) })
		}
	}
}

// Replace cancels every watch as compacted, the one reason after which all
// clients list again.
func (h *Hub) Replace(rev int64) {
	h.Suspend(nil)
	notice := wire.Compacted(max(rev, 1), "etcd_proxy: the cluster was restored or replaced, or the mirror differed from it, so its history is not the one watched")
	for _, sh := range h.shards {
		sh.eachStream((*Stream).forgetHistory)
		sh.eachWatch(func(ref index.Ref, w *index.Watch) { sh.streamOf(w).retire(ref, notice, reasonHistoryLost) })
		sh.locked(sh.forgetHistory)
	}
}

// Find gives visit the watches that concern a range, until that returns false. rev is the last up to
// which a watch has been queued its events. visit is called under a lock, and must not keep the range.
func (h *Hub) Find(keys keyspace.Range, visit func(c Client, key, end []byte, rev int64) bool) {
	more := true
	for _, sh := range h.shards {
		sh.eachWatchWhile(func(ref index.Ref, w *index.Watch) bool {
			if key, end := sh.index.Range(ref); more && keys.Meets(key, end) {
				more = visit(sh.streamOf(w).client, key, end, sh.positionOf(w))
			}
			return more
		})
	}
}

// Stats is a Hub's state.
type Stats struct {
	Revision, CompactRevision int64
	// CatchingUp counts those of Watches that are not live.
	Watches, CatchingUp, Streams int64
	// Events counts those queued since the start, once for each watch.
	Events int64
	// Cancels counts ended and refused watches by reason.
	Cancels map[string]int64
}

// Stats adds up the shards, one after the other.
func (h *Hub) Stats() Stats {
	stats := Stats{Cancels: make(map[string]int64, len(reasonNames))}
	for i, sh := range h.shards {
		sh.mu.Lock()
		if i == 0 || sh.rev < stats.Revision {
			stats.Revision, stats.CompactRevision = sh.rev, sh.compacted
		}
		stats.Watches += int64(sh.index.Count(index.Live) + sh.behind())
		stats.Events += sh.events
		stats.CatchingUp += int64(sh.behind())
		stats.Streams += int64(len(sh.streams) - len(sh.spare))
		for reason, name := range reasonNames {
			stats.Cancels[name] += sh.cancels[reason]
		}
		sh.mu.Unlock()
	}
	return stats
}

// A Reason is why a watch ended, or never began.
type Reason uint8

// The reasons for which the hub's caller may refuse a watch are exported.
const (
	reasonClient Reason = iota
	reasonStreamClosed
	reasonCompacted
	reasonHistoryLost
	ReasonDenied
	ReasonInvalid
	reasonLimit
	reasonOutside
)

var reasonNames = [...]string{
	reasonClient: "client", reasonStreamClosed: "stream_closed", reasonCompacted: "compacted",
	reasonHistoryLost: "history_lost", ReasonDenied: "denied", ReasonInvalid: "invalid", reasonLimit: "limit",
	reasonOutside: "outside_prefix",
}
