package upstream

import (
	"container/list"
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// outdoneWait is how long calls stay on an unhealthy connection while another
// member serves. After an election, members learn of the leader one by one.
const outdoneWait = 2 * time.Second

var errUnneeded = errors.New("it is not needed")

// connections has every connection that carries calls, or is being tried for that.
//
// A connection joins at most one pool, for life, and only once it has proved itself. A pool takes
// calls only on those that are at the primary's address, and doing as well as the primary. Which
// connection that is, and what is dialled, is decided elsewhere.
type connections struct {
	mu  *stateLock
	log *logQueue
	// probing is the goroutines of all connections.
	probing contain.Group

	// shared is the connections of pools, and those that are being tried.
	shared    []*conn
	pools     [classes]pool
	certified map[poolKey]*certifiedPool
	// stopped is set when Run ends. No call is taken after that.
	stopped bool
}

func newConnections(mu *stateLock, log *logQueue) *connections {
	cs := &connections{mu: mu, log: log, certified: map[poolKey]*certifiedPool{}}
	for k := range classes {
		cs.pools[k].class = k
	}
	return cs
}

// pool is the way to make calls. It needs no lock.
func (cs *connections) pool(key poolKey) poolConn { return poolConn{conns: cs, key: key} }

func (cs *connections) all() []*conn {
	all := slices.Clone(cs.shared)
	for _, p := range cs.certified {
		all = append(all, p.conns...)
	}
	return all
}

// retireAll has new calls wait for new connections, as after a failure that has just begun.
func (cs *connections) retireAll() {
	for _, c := range cs.all() {
		c.retire()
	}
	for k := range classes {
		cs.pools[k].emptySince = time.Time{}
	}
}

func (cs *connections) stop() {
	cs.stopped = true
	for _, c := range cs.all() {
		c.giveUp(ErrStopped)
	}
	for k := range classes {
		cs.pools[k].refuse(ErrUnreachable)
	}
	for _, p := range cs.certified {
		p.refuse(ErrUnreachable)
	}
}

// refusal is why a call that finds no room should not wait for it, or nil.
func (cs *connections) refusal(p *pool, now time.Time) error {
	switch {
	case cs.stopped, lasted(p.emptySince, failoverWait, now), lasted(cs.pools[shortCalls].emptySince, failoverWait, now):
		return ErrUnreachable
	case p.class == waitingCalls && len(p.usable) >= maxConns[p.class]:
		return errPoolFull
	}
	return nil
}

// acquire returns a connection with room for one call, which must be released. It
// waits out a failover, as a request not yet sent need not fail.
func (cs *connections) acquire(ctx context.Context, k poolKey) (*conn, error) {
	c, place, err := cs.takeOrQueue(k)
	if place == nil {
		return c, err
	}
	cs.mu.changed.Ring()
	w := place.Value.(*waiter)
	select {
	case <-w.done:
		return w.conn, w.err
	case <-ctx.Done():
	}
	if c := cs.leaveQueue(place); c != nil {
		c.release()
	}
	return nil, status.FromContextError(ctx.Err()).Err()
}

// takeOrQueue takes the lock.
func (cs *connections) takeOrQueue(k poolKey) (*conn, *list.Element, error) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	p, err := cs.poolOf(k)
	if err != nil {
		return nil, nil, err
	}
	if c := p.take(); c != nil {
		return c, nil, nil
	}
	if err := cs.refusal(p, time.Now()); err != nil {
		return nil, nil, err
	}
	return nil, p.queue.PushBack(&waiter{pool: p, done: make(chan struct{})}), nil
}

// leaveQueue returns the connection that the waiter was given meanwhile, if any. It takes the lock.
func (cs *connections) leaveQueue(place *list.Element) *conn {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	w := place.Value.(*waiter)
	w.pool.queue.Remove(place)
	return w.conn
}

func (c *conn) release() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.calls, c.idleSince = c.calls-1, time.Time{}
	c.pool.serveQueue()
}

func (cs *connections) assign(c *conn, k class) {
	c.pool = &cs.pools[k]
	c.address.redial.Reset()
	c.address.nextDial = time.Time{}
}

// fits reports whether c is doing as well as the primary.
func (c *conn) fits(primary *conn) bool { return c.rank() != unusable && c.rank() >= primary.rank() }

// fillPools gives new connections to the pools that need them, and returns how many
// more are needed.
func (cs *connections) fillPools(primary *conn, now time.Time) (needed int) {
	for k := range classes {
		p := &cs.pools[k]
		p.usable = p.usable[:0]
		for _, c := range cs.shared {
			if c.pool == p && c.fits(primary) {
				p.usable = append(p.usable, c)
			}
		}
		// A lone member cannot prove a new connection while it defragments, so the usual
		// classes have theirs beforehand.
		wanted := k != maintenanceCalls || p.queue.Len() > 0
		needs := func() bool { return wanted && p.crowded(nil) && len(p.usable) < maxConns[k] }
		for _, c := range cs.shared {
			if c.pool == nil && primary != nil && c.address == primary.address && c.fits(primary) && needs() {
				cs.assign(c, k)
				p.usable = append(p.usable, c)
			}
		}
		p.serveQueue()
		if needs() {
			needed++
		}
		track(&p.emptySince, wanted && len(p.usable) == 0, now)
		if err := cs.refusal(p, now); err != nil {
			p.refuse(err)
		}
	}
	return needed
}

// closeUseless gives up the connections that are lost, disproved or not needed.
func (cs *connections) closeUseless(primary *conn, now time.Time) {
	var lostMembers []uint64
	cs.shared = slices.DeleteFunc(slices.Clone(cs.shared), func(c *conn) bool {
		reason := cs.reasonToClose(c, primary, now)
		switch {
		case reason == nil:
			return false
		case c.pool == nil:
			c.address.nextDial = now.Add(c.address.redial.Next())
		case !errors.Is(reason, errUnneeded):
			lostMembers = append(lostMembers, c.who.Member)
			cs.log.add(zap.WarnLevel, "giving up a connection", zap.Stringer("endpoint", c.endpoint), zap.Int("calls", c.calls), zap.NamedError("reason", reason))
		}
		c.giveUp(reason)
		return true
	})
	for _, c := range cs.all() {
		// A spent connection cannot be probed, so it shares the fate of its member's others.
		if c.spent && (c.pool == nil || c.pool.class != maintenanceCalls) && slices.Contains(lostMembers, c.who.Member) {
			c.giveUp(errSilent)
		}
	}
}

// reasonToClose is nil for a connection that is to stay open.
func (cs *connections) reasonToClose(c, primary *conn, now time.Time) error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	if c.pool == nil {
		// A slow member may yet prove itself, or finish the login that the others wait for.
		waiting := c.health == untried || c.health == silent || c.health == slow && c.compared != c.choice.cluster.history
		if !c.retired && (waiting && now.Sub(c.dialedAt) < trialLife || c.own.loggingIn.Load()) {
			return nil
		}
		return errUnneeded
	}

	outdone := c.health < healthy && primary.rank() == healthy && c.who.Member != primary.who.Member && c.pool.class != maintenanceCalls
	outdone = outdone && !c.spent
	track(&c.outdoneSince, outdone, now)
	track(&c.idleSince, c.calls == 0, now)
	spare := c != primary && (c.pool.onDemand() || !c.pool.crowded(c))
	switch err := c.verify(); {
	case c.calls == 0 && (c.retired || spare && lasted(c.idleSince, c.pool.idleTimeout(), now)) && !cs.probesForSpent(c):
		return errUnneeded
	case err != nil:
		return err
	case outdone && c.pool == &cs.pools[ownCalls], lasted(c.outdoneSince, outdoneWait, now):
		// The proxy's own calls can all be made again.
		return c.trouble
	}
	return nil
}

// probesForSpent reports whether c's probes are all that is known of a member to which a
// spent connection still carries calls.
func (cs *connections) probesForSpent(c *conn) bool {
	return !c.spent && c.pool.class != ownCalls && !c.pool.onDemand() &&
		slices.ContainsFunc(cs.shared, func(other *conn) bool {
			return other.spent && other.calls > 0 && other.who.Member == c.who.Member
		})
}
