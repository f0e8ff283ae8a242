package upstream

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// errSpent is how a connection refuses gRPC's attempt to dial it again. A call that
// fails with it was never sent.
var errSpent = errors.New("the connection to etcd has closed")

// A conn is one network connection. What it proves holds for its life, because it
// is never dialled again.
type conn struct {
	target
	mu *stateLock
	// choice is told what the probes find.
	choice   *choice
	address  *address
	dialedAt time.Time

	client *grpc.ClientConn
	own    *ownConn
	frames frameTap
	// heardAtAsk is what frames had heard when the last request was sent.
	heardAtAsk atomic.Int64
	// ctx ends when the connection is given up. Its cause is the reason.
	ctx      context.Context
	giveUp   context.CancelCauseFunc
	probeNow wake.Bell
	// closed ends when gRPC closes the socket, for whatever reason.
	closed     context.Context
	noteClosed context.CancelFunc

	// The rest is guarded by mu.
	proof
	health health
	// trouble is why it is not healthy.
	trouble error
	// outdoneSince is since when it has been unhealthy while another member served.
	outdoneSince time.Time

	// pool is nil until it is chosen to carry calls.
	pool      *pool
	calls     int
	idleSince time.Time
	// A retired connection takes no new calls, and closes after the last. A spent one
	// is retired by its peer, and so cannot be probed either.
	retired, spent bool
}

// open starts a connection, which lasts until it is given up or ctx ends. It has a certificate for
// signFor, unless that is zero. Each of its streams has the given window. It needs the lock.
func (ch *choice) open(ctx context.Context, a *address, signFor Identity, own *login, window int32) (*conn, error) {
	files := ch.book.cfg.TLS
	files.signFor = signFor
	c := &conn{target: target{a.endpoint, files, Resolver(ch.book.cfg.Resolvers)}, mu: ch.mu, choice: ch, address: a, dialedAt: time.Now(), probeNow: wake.NewBell()}
	c.closed, c.noteClosed = context.WithCancel(context.Background())
	ownCertificate := a.endpoint.TLS && files.Cert != "" && files.signFor == Identity{}
	var dialed, named atomic.Bool
	var err error
	c.client, err = c.connect(window,
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			if dialed.Swap(true) {
				return nil, errSpent
			}
			return c.dial(ctx, addr)
		}),
		grpc.WithTransportCredentials(tappedCredentials{c.credentials(&named), c}),
		grpc.WithPerRPCCredentials(viaStamp{id: ch.id, named: &named, certified: ownCertificate, login: own}),
	)
	if err != nil {
		return nil, err
	}
	c.ctx, c.giveUp = context.WithCancelCause(ctx)
	c.own = newOwnConn(c.client, own, a)
	return c, nil
}

// run probes the connection until it is given up, and then closes it.
func (c *conn) run() {
	var watching contain.Group
	watching.Go(c.noticeClosing)
	if err := contain.Do(c.keepProbing); err != nil {
		c.giveUp(err)
	}
	<-c.ctx.Done()
	c.mu.changed.Ring()
	watching.Wait()
	// Its calls are ending with the socket's error, and would be told by Close that
	// they were cancelled.
	c.awaitIdle()
	_ = c.client.Close()
}

func (c *conn) awaitIdle() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for busy := true; busy; {
		c.mu.with(func() { busy = c.calls > 0 })
		busy = busy && wake.Sleep(ctx, probeGap)
	}
}

// noticeClosing marks the connection as spent when its peer closes it, or says that
// it will.
func (c *conn) noticeClosing() {
	c.client.Connect()
	for state := c.client.GetState(); state != connectivity.Ready; state = c.client.GetState() {
		if !c.client.WaitForStateChange(c.ctx, state) {
			return
		}
	}
	if c.client.WaitForStateChange(c.ctx, connectivity.Ready) {
		c.spend()
	}
}

func (c *conn) spend() {
	c.mu.with(func() { c.retire(); c.spent = true })
	c.mu.changed.Ring()
}

// retire, inPlay and verify need the lock.
func (c *conn) retire() { c.retired = true }

func (c *conn) inPlay() bool { return !c.retired && c.ctx.Err() == nil }

func (c *conn) verify() error { return c.address.verify(c.proof, c.choice.cluster.history) }

// tappedCredentials puts a conn's tap between TLS and gRPC.
type tappedCredentials struct {
	credentials.TransportCredentials
	conn *conn
}

func (t tappedCredentials) ClientHandshake(ctx context.Context, authority string, raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	// Closing the socket has gRPC end the calls that were sent with Unavailable.
	contain.OnDone(t.conn.ctx, func() { _ = raw.Close() })
	secured, info, err := t.TransportCredentials.ClientHandshake(ctx, authority, raw)
	if err != nil {
		return nil, nil, err
	}
	return tappedConn{secured, t.conn}, info, nil
}

func (t tappedCredentials) Clone() credentials.TransportCredentials { return t }

type tappedConn struct {
	net.Conn
	conn *conn
}

// errGivenUp does not quote the cause: callers tell etcd's errors by their text.
var errGivenUp = errors.New("etcd_proxy gave up its connection to etcd")

// Read fails without naming an address, as gRPC passes that text on to every call in progress.
func (t tappedConn) Read(p []byte) (int, error) {
	n, err := t.Conn.Read(p)
	t.conn.frames.see(p[:n])
	if err == nil {
		return n, nil
	}
	if t.conn.ctx.Err() != nil {
		return n, errGivenUp
	}
	failed, hasAddresses := errors.AsType[*net.OpError](err)
	if hasAddresses {
		err = &net.OpError{Op: failed.Op, Err: failed.Err}
	}
	return n, err
}

func (t tappedConn) Close() error {
	t.conn.noteClosed()
	t.conn.frames.queues.endAll()
	return t.Conn.Close()
}
