package upstream

import (
	"container/list"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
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
	// certifiedIdle is that for an identity's, which costs etcd a handshake to open and nothing to keep.
	certifiedIdle = 10 * time.Minute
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
// It needs the lock.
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

// A poolConn puts each call on a connection of one pool. That of ownCalls adds the proxy's credential.
type poolConn struct {
	conns *connections
	key   poolKey
	// link, unless nil, must not have ended.
	link *Link
}

func classOf(method string, stream bool) class {
	switch method {
	case pb.Maintenance_Defragment_FullMethodName, pb.Maintenance_Snapshot_FullMethodName,
		pb.Maintenance_Hash_FullMethodName, pb.Maintenance_HashKV_FullMethodName:
		return maintenanceCalls
	case v3lockpb.Lock_Lock_FullMethodName, v3electionpb.Election_Campaign_FullMethodName:
		return waitingCalls
	}
	if stream {
		return waitingCalls
	}
	return shortCalls
}

// start has send make a call on a connection, and on another if the first turns out
// to have closed before the call was sent. send must see to the release.
func (p poolConn) start(ctx context.Context, send func(*conn, grpc.ClientConnInterface) error) error {
	for {
		c, err := p.conns.acquire(ctx, p.key)
		if err != nil {
			return err
		}
		switch {
		case p.link != nil && p.link.ctx.Err() != nil:
			c.release()
			return ErrUnreachable
		case p.key.class == ownCalls:
			err = send(c, c.own)
		default:
			err = send(c, c.client)
		}
		if !unsent(err) {
			return err
		}
		c.spend()
	}
}

// unsent reports whether a call failed for want of a connection. gRPC keeps only the
// text of a dialer's error, and quotes it.
func unsent(err error) bool {
	return err != nil && strings.Contains(err.Error(), "Error while dialing: "+errSpent.Error())
}

func (p poolConn) Invoke(ctx context.Context, method string, req, resp any, opts ...grpc.CallOption) error {
	return p.start(ctx, func(c *conn, client grpc.ClientConnInterface) (err error) {
		defer func() { c.finish(err) }()
		c.noteAsked()
		if gate, ok := gateOf(opts); ok {
			return gate.invoke(ctx, c, client, method, req, resp, opts)
		}
		return client.Invoke(ctx, method, req, resp, opts...)
	})
}

func (p poolConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (stream grpc.ClientStream, _ error) {
	err := p.start(ctx, func(c *conn, client grpc.ClientConnInterface) (err error) {
		var once sync.Once
		finish := func(err error) { once.Do(func() { c.finish(err) }) }
		opts := append(slices.Clip(opts), grpc.OnFinish(finish))
		if gate, ok := gateOf(opts); ok {
			stream, err = gate.newStream(ctx, c, client, desc, method, opts)
		} else {
			stream, err = client.NewStream(ctx, desc, method, opts...)
		}
		if err != nil {
			finish(err)
		} else if c.certified() {
			stream = askingStream{stream, c}
		}
		return err
	})
	return stream, err
}

// finish releases the connection at the end of a call.
func (c *conn) finish(err error) {
	if status.Code(err) == codes.Unavailable {
		c.noteAsked()
	}
	c.release()
}
