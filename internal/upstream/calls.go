package upstream

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
)

// Callers makes calls with no credential but what their context carries: a token, or an
// Identity. A call ends with Unavailable if its connection is given up.
func (u *Upstream) Callers() grpc.ClientConnInterface { return caller{up: u} }

// Own is Callers with the proxy's own credential. Its calls require a leader.
func (u *Upstream) Own() grpc.ClientConnInterface { return caller{up: u, own: true} }

// KV is clientv3's way of writing requests, on Own. It does not retry.
func (u *Upstream) KV() clientv3.KV {
	return clientv3.NewKVFromKVClient(pb.NewKVClient(u.Own()), nil)
}

// Renew keeps a lease of the proxy's own alive, and reports whether it still exists.
func (u *Upstream) Renew(ctx context.Context, lease int64) (alive bool, _ error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewLeaseClient(u.Own()).LeaseKeepAlive(ctx)
	if err != nil {
		return false, err
	}
	_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: lease}) // Recv has the reason if this fails.
	resp, err := stream.Recv()
	return resp.GetTTL() > 0, err
}

// A caller puts each call on a connection of its class.
type caller struct {
	up  *Upstream
	own bool
	// link, unless nil, must not have ended.
	link *Link
}

func (c caller) classOf(method string, stream bool) class {
	if c.own {
		return ownCalls
	}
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
func (c caller) start(ctx context.Context, k poolKey, send func(*conn, grpc.ClientConnInterface) error) error {
	for {
		conn, err := c.up.acquire(ctx, k)
		if err != nil {
			return err
		}
		switch {
		case c.link != nil && c.link.ctx.Err() != nil:
			conn.release()
			return ErrUnreachable
		case c.own:
			err = send(conn, conn.own)
		default:
			err = send(conn, conn.client)
		}
		if !unsent(err) {
			return err
		}
		conn.spend()
	}
}

// unsent reports whether a call failed for want of a connection. gRPC keeps only the
// text of a dialer's error, and quotes it.
func unsent(err error) bool {
	return err != nil && strings.Contains(err.Error(), "Error while dialing: "+errSpent.Error())
}

func (c caller) Invoke(ctx context.Context, method string, req, resp any, opts ...grpc.CallOption) error {
	return c.invokeAsCaller(ctx, method, req, func(ctx context.Context, key poolKey) error {
		return c.invoke(ctx, key, method, req, resp, opts)
	})
}

func (c caller) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.streamAsCaller(ctx, desc, method, func(ctx context.Context, key poolKey) (grpc.ClientStream, error) {
		return c.newStream(ctx, key, desc, method, opts)
	})
}

func (c caller) invoke(ctx context.Context, key poolKey, method string, req, resp any, opts []grpc.CallOption) error {
	return c.start(ctx, key, func(conn *conn, client grpc.ClientConnInterface) error {
		defer conn.release()
		if gate, ok := gateOf(opts); ok {
			return gate.invoke(ctx, conn, client, method, req, resp, opts)
		}
		return client.Invoke(ctx, method, req, resp, opts...)
	})
}

func (c caller) newStream(ctx context.Context, key poolKey, desc *grpc.StreamDesc, method string, opts []grpc.CallOption) (stream grpc.ClientStream, _ error) {
	err := c.start(ctx, key, func(conn *conn, client grpc.ClientConnInterface) (err error) {
		release := sync.OnceFunc(conn.release)
		opts := append(slices.Clip(opts), grpc.OnFinish(func(error) { release() }))
		if gate, ok := gateOf(opts); ok {
			stream, err = gate.newStream(ctx, conn, client, desc, method, opts)
		} else {
			stream, err = client.NewStream(ctx, desc, method, opts...)
		}
		if err != nil {
			release()
		}
		return err
	})
	return stream, err
}

// Version is the member's own page. VersionPage replaces it.
func (u *Upstream) Version(ctx context.Context, via []string) ([]byte, error) {
	return u.page(ctx, "/version", via)
}

// page is get at the address in use, for a request that has passed the proxies in via.
func (u *Upstream) page(ctx context.Context, path string, via []string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, failoverWait)
	defer cancel()
	c, err := u.acquire(ctx, poolKey{class: ownCalls})
	if err != nil {
		return nil, err
	}
	c.release()
	// The page comes over a connection of its own, which cannot prove itself.
	var shared bool
	c.locked(func() { shared = time.Since(c.address.strangerAt) < takeoverWait })
	if shared {
		return nil, fmt.Errorf("%s also leads to another cluster", c.endpoint)
	}
	return c.get(ctx, path, append(slices.Clip(via), u.id))
}
