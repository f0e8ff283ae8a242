package lease

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A fence is a safeguard that a world can be made to ignore.
type fence string

const (
	allFences       fence = ""
	expiryCompare   fence = "the comparison in the swap to expired"
	takeoverCompare fence = "the comparison in a takeover"
	readBarrier     fence = "the barrier before reading the owner"
	sentSwap        fence = "no acknowledgement after sending the swap"
)

var errLost = errors.New("no reply")

// A world is a model of etcd and a network, around real keepers. It runs on the
// clock of a synctest bubble.
type world struct {
	without fence
	// hostile adds delays, losses, pauses and lag.
	hostile bool
	// distance is added to every journey to etcd or back.
	distance time.Duration
	// extension is what a new leader adds to each TTL. etcd adds its election timeout.
	extension time.Duration
	running   sync.WaitGroup

	mu   sync.Mutex
	rand *rand.Rand
	rev  int64
	term uint64
	// leaderAt is when the election under way ends.
	leaderAt time.Time
	leases   map[int64]*modelLease
	// keys holds every version of each owner key, for mirrors that lag.
	keys map[int64][]version

	violations []string
}

type version struct {
	record
	at time.Time
}

type modelLease struct {
	ttl time.Duration
	// expires is etcd's own countdown. promised is a TTL after the sending of the
	// last keep-alive that was acknowledged.
	expires, promised, ended time.Time
}

func newWorld(seed uint64) *world {
	return &world{rand: rand.New(rand.NewPCG(seed, 0)), term: 1, leases: map[int64]*modelLease{}, keys: map[int64][]version{}}
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) upTo(d time.Duration) (n time.Duration) {
	w.locked(func() { n = time.Duration(w.rand.Int64N(int64(d))) })
	return n
}

func (w *world) oneIn(n int) bool { return w.upTo(time.Duration(n)) == 0 }

func (w *world) latency() time.Duration {
	if w.hostile && w.oneIn(6) {
		return w.upTo(3 * time.Second)
	}
	return w.distance + w.upTo(5*time.Millisecond)
}

// elect leaves etcd without a leader for a while, and restarts every countdown.
func (w *world) elect(lasts time.Duration) {
	w.locked(func() {
		w.term++
		w.leaderAt = time.Now().Add(lasts)
		for id := range w.leases {
			if l := w.live(id); l != nil {
				l.expires = w.leaderAt.Add(w.extension + l.ttl)
			}
		}
	})
}

// live returns a lease unless it has ended. etcd's own expiry is applied here.
func (w *world) live(id int64) *modelLease {
	l := w.leases[id]
	if l != nil && l.ended.IsZero() && time.Now().After(l.expires) {
		l.ended = l.expires
	}
	if l == nil || !l.ended.IsZero() {
		return nil
	}
	return l
}

func (w *world) key(id int64, asOf time.Time) record {
	for _, v := range slices.Backward(w.keys[id]) {
		if v.at.After(asOf) {
			continue
		}
		if v.expired && w.live(id) == nil && !w.leases[id].ended.After(asOf) {
			return record{} // The key was attached to the lease, and went with it.
		}
		return v.record
	}
	return record{}
}

// A node is one run of a proxy, and its view of the world.
type node struct {
	*world
	keeper *keeper
	ctx    context.Context
	kill   context.CancelFunc
	// thawAt is guarded by the world's lock.
	thawAt time.Time
}

func (w *world) start(ctx context.Context) *node {
	n := &node{world: w}
	n.ctx, n.kill = context.WithCancel(ctx)
	n.keeper = &keeper{ledger: n, log: zap.NewNop()}
	w.running.Go(func() { n.keeper.run(n.ctx, func() bool { return true }) })
	return n
}

func (n *node) whilePaused() {
	var thawAt time.Time
	n.locked(func() { thawAt = n.thawAt })
	time.Sleep(time.Until(thawAt))
}

// call runs f at etcd. The caller may give up, or its reply be lost, and f still
// runs when the request arrives.
func call[T any](ctx context.Context, n *node, f func() T) (result T, err error) {
	n.whilePaused()
	defer n.whilePaused()
	if err := errors.Join(ctx.Err(), n.ctx.Err()); err != nil {
		return result, err
	}
	there, back := n.latency(), n.latency()
	broken := n.hostile && n.oneIn(8)
	replies := make(chan T, 1)
	n.running.Go(func() {
		time.Sleep(there)
		var reply T
		led := false
		n.locked(func() {
			if led = !time.Now().Before(n.leaderAt); led {
				reply = f()
			}
		})
		if time.Sleep(back); led {
			replies <- reply
		}
		close(replies)
	})
	if broken {
		time.Sleep(time.Millisecond)
		return result, errLost
	}
	select {
	case result, ok := <-replies:
		if ok {
			return result, nil
		}
	case <-ctx.Done():
	}
	return result, errLost
}

func (n *node) reachable() (led bool) {
	n.whilePaused()
	n.locked(func() { led = !time.Now().Before(n.leaderAt) })
	return led
}

func (n *node) read(ctx context.Context, id int64) (record, error) {
	var lag time.Duration
	if n.without == readBarrier {
		lag = n.upTo(3 * time.Second)
	}
	return call(ctx, n, func() record {
		rec := n.key(id, time.Now().Add(-lag))
		rec.term = n.term
		return rec
	})
}

func (n *node) swap(ctx context.Context, id, rev int64, expired bool) (int64, error) {
	if table := &n.keeper.table; expired && n.without == sentSwap {
		table.mu.Lock()
		if e := table.entries[id]; e != nil {
			e.fenced = false
		}
		table.mu.Unlock()
	}
	unchecked := expired && n.without == expiryCompare || !expired && n.without == takeoverCompare
	return call(ctx, n, func() int64 {
		if n.key(id, time.Now()).rev != rev && !unchecked || expired && n.live(id) == nil {
			return 0
		}
		n.rev++
		n.keys[id] = append(n.keys[id], version{record{rev: n.rev, expired: expired}, time.Now()})
		return n.rev
	})
}

func (n *node) remove(ctx context.Context, id, rev int64) error {
	_, err := call(ctx, n, func() bool {
		if n.key(id, time.Now()).rev != rev {
			return false
		}
		if n.live(id) != nil {
			n.violations = append(n.violations, fmt.Sprintf("the owner key of lease %d was removed while it lived", id))
		}
		n.keys[id] = append(n.keys[id], version{at: time.Now()})
		return true
	})
	return err
}

func (n *node) countdown(ctx context.Context, id int64) (reading, error) {
	asked := time.Now()
	r, err := call(ctx, n, func() reading {
		l := n.live(id)
		if l == nil {
			return reading{term: n.term}
		}
		return reading{ttl: l.ttl, left: time.Until(l.expires).Truncate(time.Second), term: n.term}
	})
	r.asked, r.answered = asked, time.Now()
	return r, err
}

func (n *node) revoke(ctx context.Context, id int64) error {
	_, err := call(ctx, n, func() bool {
		l := n.live(id)
		if l != nil {
			l.ended = time.Now()
		}
		return l != nil
	})
	return err
}

func (n *node) grant(id int64, ttl time.Duration) {
	var term uint64
	n.locked(func() {
		term = n.term
		n.leases[id] = &modelLease{ttl: ttl, expires: time.Now().Add(ttl), promised: time.Now().Add(ttl)}
	})
	_ = n.keeper.granted(n.ctx, id, ttl, term) // A lease without a key is left to etcd.
}

// keepAlive is one attempt by a holder with some patience. It takes the same
// steps as Service.renew, and reports whether it was acknowledged.
func (n *node) keepAlive(id int64, patience time.Duration) bool {
	sent := time.Now()
	ctx, cancel := context.WithTimeout(n.ctx, patience)
	defer cancel()
	time.Sleep(n.latency())
	n.whilePaused()

	attempt := n.keeper.table.begin(id)
	type renewed struct {
		ttl  time.Duration
		term uint64
	}
	renew := func() renewed {
		l := n.live(id)
		if l == nil {
			return renewed{}
		}
		l.expires = time.Now().Add(l.ttl)
		return renewed{l.ttl, n.term}
	}
	r, err := call(ctx, n, renew)
	for err != nil && wake.Sleep(ctx, 100*time.Millisecond) {
		r, err = call(ctx, n, renew)
	}
	acknowledged := false
	if r.ttl > 0 {
		acknowledged, err = n.keeper.confirm(ctx, id, r.ttl, r.term)
	}
	n.keeper.table.end(attempt, err != nil)

	n.locked(func() {
		if l := n.leases[id]; acknowledged && sent.Add(l.ttl).After(l.promised) {
			l.promised = sent.Add(l.ttl)
		}
	})
	return acknowledged
}

// renewDirectly is a keep-alive that no proxy sees.
func (w *world) renewDirectly(id int64) {
	w.locked(func() {
		if l := w.live(id); l != nil {
			l.expires = time.Now().Add(l.ttl)
			l.promised = l.expires
		}
	})
}

// settle waits for everything to stop, and returns the promises broken.
func (w *world) settle() []string {
	w.running.Wait()
	for id, l := range w.leases {
		if w.live(id) == nil && l.ended.Before(l.promised) {
			w.violations = append(w.violations, fmt.Sprintf("lease %d ended %s early", id, l.promised.Sub(l.ended)))
		}
	}
	return w.violations
}
