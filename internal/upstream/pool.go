package upstream

import (
	"container/list"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	// failoverWait is how long calls wait for a connection, counted from the loss of the
	// last one. In a longer outage they are refused at once, so that their clients try
	// another proxy.
	failoverWait = 5 * time.Second
	// reservedStreams are kept on each connection for its probe and for pings.
	reservedStreams = 3
	// idleTimeout is how long a connection that its pool can do without stays open.
	idleTimeout = 30 * time.Second
	// certifiedIdle is that for an identity's. By then its probes have cost etcd as much as a new one would.
	certifiedIdle = 10 * time.Second
)

// ErrUnreachable is the status of a call that was never sent. Its text is the
// one after which clientv3 knows that retrying a write is safe.
var ErrUnreachable = status.Error(codes.Unavailable, "there is no connection available")

var errPoolFull = status.Errorf(codes.ResourceExhausted,
	"etcd_proxy: waiting calls fill all %d connections to etcd; raise its limit of streams for each", maxConns[waitingCalls])

// A class is calls that share connections, and share them with no others.
type class uint8

const (
	// ownCalls are the proxy's. A client's large reply never delays the mirror.
	ownCalls class = iota
	shortCalls
	// waitingCalls last as long as their clients like, and so would use up the streams.
	waitingCalls
	// maintenanceCalls make a member slow, and must not be given up for that.
	maintenanceCalls
	classes
)

// maxConns bounds each pool. Past it, waiting calls are refused, and others queue.
var maxConns = [classes]int{ownCalls: 16, shortCalls: 64, waitingCalls: 1024, maintenanceCalls: 4}

// A poolKey says whose connections a call needs. Its identity is zero unless that has an issuer.
type poolKey struct {
	class    class
	identity Identity
}

// onDemand reports whether the pool has connections only while it has calls, and a little after.
func (k poolKey) onDemand() bool { return k.class == maintenanceCalls || k.identity != Identity{} }

func (k poolKey) idleTimeout() time.Duration {
	if k.identity != (Identity{}) {
		return certifiedIdle
	}
	return idleTimeout
}

// A pool is the connections of one key, and the calls that wait for room on them.
// It is guarded by Upstream.mu.
type pool struct {
	poolKey
	// usable is the connections that take new calls, as of Run's last decision.
	usable []*conn
	// emptySince is since when it has needed a connection, and had none.
	emptySince time.Time
	// queue holds a *waiter for each call, the oldest first.
	queue list.List
}

// A waiter is given a connection or an error, and then done is closed.
type waiter struct {
	pool *pool
	conn *conn
	err  error
	done chan struct{}
}

// capacity is how many calls a connection carries at once.
func (c *conn) capacity() int { return max(1, c.frames.streamLimit()-reservedStreams) }

// take counts a call on the first connection that has room, so that the last ones
// fall idle. It returns nil if there is none.
func (p *pool) take() *conn {
	for _, c := range p.usable {
		if c.calls < c.capacity() && c.inPlay() {
			c.calls++
			return c
		}
	}
	return nil
}

// crowded reports whether less than a quarter of a connection is free, without
// counting the connection except.
func (p *pool) crowded(except *conn) bool {
	free := 0
	for _, c := range p.usable {
		if c == except {
			continue
		}
		if free += c.capacity() - c.calls; free > c.capacity()/4 {
			return false
		}
	}
	return true
}

// serveQueue gives whatever room there is to the calls that have waited longest.
func (p *pool) serveQueue() {
	for p.queue.Len() > 0 {
		c := p.take()
		if c == nil {
			return
		}
		w := p.queue.Remove(p.queue.Front()).(*waiter)
		w.conn = c
		close(w.done)
	}
}

// refuse fails every call that waits.
func (p *pool) refuse(err error) {
	for p.queue.Len() > 0 {
		w := p.queue.Remove(p.queue.Front()).(*waiter)
		w.err = err
		close(w.done)
	}
}

// refusal is why a call that finds no room should not wait for it, or nil. It needs
// u.mu.
func (u *Upstream) refusal(p *pool, now time.Time) error {
	switch {
	case u.stopped, lasted(p.emptySince, failoverWait, now), lasted(u.pools[shortCalls].emptySince, failoverWait, now):
		return ErrUnreachable
	case p.class == waitingCalls && len(p.usable) >= maxConns[p.class]:
		return errPoolFull
	}
	return nil
}

// acquire returns a connection with room for one call, which must be released. It
// waits out a failover, as a request not yet sent need not fail.
func (u *Upstream) acquire(ctx context.Context, k poolKey) (*conn, error) {
	c, place, err := u.takeOrQueue(k)
	if place == nil {
		return c, err
	}
	u.steerNow.Ring()
	w := place.Value.(*waiter)
	select {
	case <-w.done:
		return w.conn, w.err
	case <-ctx.Done():
	}
	if c := u.leaveQueue(place); c != nil {
		c.release()
	}
	return nil, status.FromContextError(ctx.Err()).Err()
}

func (u *Upstream) takeOrQueue(k poolKey) (*conn, *list.Element, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	p, err := u.poolOf(k)
	if err != nil {
		return nil, nil, err
	}
	if c := p.take(); c != nil {
		return c, nil, nil
	}
	if err := u.refusal(p, time.Now()); err != nil {
		return nil, nil, err
	}
	return nil, p.queue.PushBack(&waiter{pool: p, done: make(chan struct{})}), nil
}

// leaveQueue returns the connection that the waiter was given meanwhile, if any.
func (u *Upstream) leaveQueue(place *list.Element) *conn {
	u.mu.Lock()
	defer u.mu.Unlock()
	w := place.Value.(*waiter)
	w.pool.queue.Remove(place)
	return w.conn
}

func (c *conn) release() {
	c.up.mu.Lock()
	defer c.up.mu.Unlock()
	c.calls, c.idleSince = c.calls-1, time.Time{}
	c.pool.serveQueue()
}
