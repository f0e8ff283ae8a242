package hub

import (
	"runtime"
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// sizes are a shard's constants. They are values so that a simulation can shrink them.
type sizes struct {
	// step is how much is done in one hold of the lock. A unit is about one watch or one
	// change visited.
	step int
	// previous is how many previous values one errand reads.
	previous int
	// page is how many revisions a ride reads at a time, and the distance between its stops.
	page int64
	// nearHead is how far back a watch may be and still take the short ride. A trip of that
	// covers twice as much at most.
	nearHead int64
	// lookup is how many revisions of a ride cost as much as one lookup of a key.
	lookup int64
}

var realSizes = sizes{step: 4096, previous: 1024, page: 512, nearHead: ringRevisions, lookup: 64}

// A shard is some connections' streams and watches.
type shard struct {
	hub *Hub
	// work wakes the catch-up loop.
	work  wake.Bell
	sizes sizes

	// mu guards the rest, and the shard's connections and streams.
	mu sync.Mutex
	// budget is the work left in this hold of the lock.
	budget int
	// woken are the connections to wake when the lock is let go.
	woken []*Conn

	// store is nil while the mirror is being seeded.
	store *mirror.Store
	// prefix is that of the last store.
	prefix string
	// fault is why there is no store, if the wait for one may be long.
	fault error
	// wrecked is set for good by a panic, after which the watches are not touched.
	wrecked bool
	// rev is the last revision that all live watches have had, and head the last that any
	// has. They differ only during a fan-out.
	rev, head int64
	// Nothing before compacted is read from the store, which compacts only after this.
	compacted int64
	// The store is known to continue what watches were served, if they lack nothing
	// before unbrokenFrom.
	unbrokenFrom int64
	history      History

	index index.Index
	// streams is indexed by index.Watch.Stream; spare lists its empty places.
	streams []*Stream
	spare   []uint32
	// awaiting are the streams whose progress reply waits for a later revision, and due
	// those of them that are being looked at.
	awaiting, due map[*Stream]struct{}

	live pass
	deck deck
	// created is the last acknowledgement made, which most creates share.
	created *wire.Payload
	backlog

	// events counts those queued, once for each watch.
	events  int64
	cancels [len(reasonNames)]int64
}

func newShard(h *Hub) *shard {
	sh := &shard{hub: h, work: wake.NewBell(), sizes: realSizes, created: wire.Created(0)}
	sh.forgetHistory()
	return sh
}

// locked runs f under the lock, and reports whether it ran to its end. A panic may
// leave a watch with half of a revision, so it wrecks the hub.
func (sh *shard) locked(f func()) (ok bool) {
	defer contain.Handle(sh.hub.Wreck)
	sh.mu.Lock()
	defer sh.unlock()
	if sh.wrecked {
		return false
	}
	// Whoever gets the lock between a panic and the call of Wreck must keep out too.
	sh.wrecked, sh.budget = true, sh.sizes.step
	f()
	sh.wrecked = false
	return true
}

// unlock wakes writers afterwards, or they would only queue for the lock.
func (sh *shard) unlock() {
	woken := sh.woken
	sh.woken = nil
	sh.mu.Unlock()
	for _, c := range woken {
		c.wake()
	}
}

// An errand reads the store, without the lock. It returns what to do with the result
// under the lock, by when anything may have changed.
type errand func() (settle func())

// step runs f under the lock. If that asks for an errand, it does that and runs f again.
// It reports whether f is done.
func (sh *shard) step(f func() (_ errand, done bool)) (done bool) {
	settle := func() {}
	for {
		var next errand
		if !sh.locked(func() { settle(); next, done = f() }) {
			return true
		}
		if next == nil {
			if !done {
				runtime.Gosched() // Go's mutex would let this goroutine straight back in.
			}
			return done
		}
		settle = next()
	}
}

func (sh *shard) inSteps(f func() (_ errand, done bool)) {
	defer contain.Handle(sh.hub.Wreck)
	for done := false; !done; {
		done = sh.step(f)
	}
}

// spend takes one unit of work, and reports whether there was one.
func (sh *shard) spend() bool {
	sh.budget--
	return sh.budget >= 0
}

// eachWatch visits, in steps, the watches that are not retired.
func (sh *shard) eachWatch(visit func(index.Ref, *index.Watch)) {
	sh.eachWatchWhile(func(ref index.Ref, w *index.Watch) bool { visit(ref, w); return true })
}

// eachWatchWhile is eachWatch until visit returns false.
func (sh *shard) eachWatchWhile(visit func(index.Ref, *index.Watch) bool) {
	var ref index.Ref
	sh.inSteps(func() (errand, bool) {
		for ; ref < sh.index.Limit() && sh.spend(); ref++ {
			if w := sh.index.Active(ref); w != nil && !visit(ref, w) {
				return nil, true
			}
		}
		return nil, ref >= sh.index.Limit()
	})
}

// eachStream visits the streams in steps.
func (sh *shard) eachStream(visit func(*Stream)) {
	n := 0
	sh.inSteps(func() (errand, bool) {
		for ; n < len(sh.streams) && sh.spend(); n++ {
			if s := sh.streams[n]; s != nil {
				visit(s)
			}
		}
		return nil, n >= len(sh.streams)
	})
}

func (sh *shard) streamOf(w *index.Watch) *Stream { return sh.streams[w.Stream] }

// now is the revision after which a watch "from now" starts.
func (sh *shard) now() int64 { return max(sh.head, sh.hub.floor()) }

func (sh *shard) behind() int {
	return sh.index.Count(index.Short) + sh.index.Count(index.Long) + sh.index.Count(index.Aside)
}

// fanOut is one step of giving live watches a revision.
func (sh *shard) fanOut(changes []mirror.Change, revision *wire.Revision) (_ errand, done bool) {
	if rev := changes[0].Rev; sh.head != rev {
		sh.head = rev
		sh.begin(&sh.live, changes, revision)
	}
	if sh.rev != sh.head {
		if next, done := sh.deliver(&sh.live); !done {
			return next, false
		}
		sh.rev = sh.head
		sh.callAwaiting()
	}
	return nil, sh.answerDue()
}

func (sh *shard) adopt(store *mirror.Store) {
	if sh.rev+1 < store.Compacted() && !store.Continues() {
		sh.unbrokenFrom = store.Compacted()
	}
	sh.store, sh.prefix, sh.fault, sh.storeFailed = store, store.Prefix(), nil, false
	sh.rev, sh.head, sh.compacted = store.Rev(), store.Rev(), store.Compacted()
	sh.callAwaiting()
	sh.work.Ring()
}

// retireOutside ends the watches that a store of another prefix cannot serve.
func (sh *shard) retireOutside(store *mirror.Store) {
	notice := wire.Ended(store.Rev(), outside)
	sh.eachWatch(func(ref index.Ref, w *index.Watch) {
		if !store.Covers(sh.index.Range(ref)) {
			sh.streamOf(w).retire(ref, notice, reasonOutside)
		}
	})
}

// outside does not say what the prefix is, which a client under a namespace must not learn.
const outside = "etcd_proxy: the range is not within this proxy's mirror_prefix"

// forgetHistory is for a shard that has no active watch, and whose streams have forgotten theirs.
func (sh *shard) forgetHistory() {
	sh.history = History{sh.history.Replaced + 1, max(sh.history.ReplacedUpTo, sh.head)}
	sh.rev, sh.head, sh.compacted, sh.unbrokenFrom = 0, 0, 0, 0
	sh.rides = [...]*ride{newRide(index.Short, sh.sizes.page, maxShortRest), newRide(index.Long, sh.sizes.page, maxLongRest)}
	sh.unplaced, sh.lookups, sh.resuming = nil, nil, nil
}

func (sh *shard) wreck(cause error) {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.wrecked, sh.store, sh.fault = true, nil, cause
	for _, s := range sh.streams {
		if s != nil {
			s.client.Abort(cause)
			s.changed.Broadcast()
		}
	}
}
