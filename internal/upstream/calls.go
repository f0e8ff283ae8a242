package upstream

import (
	"context"
	"slices"
	"strings"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
)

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
	return p.start(ctx, func(c *conn, client grpc.ClientConnInterface) error {
		defer c.release()
		if gate, ok := gateOf(opts); ok {
			return gate.invoke(ctx, c, client, method, req, resp, opts)
		}
		return client.Invoke(ctx, method, req, resp, opts...)
	})
}

func (p poolConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (stream grpc.ClientStream, _ error) {
	err := p.start(ctx, func(c *conn, client grpc.ClientConnInterface) (err error) {
		release := sync.OnceFunc(c.release)
		opts := append(slices.Clip(opts), grpc.OnFinish(func(error) { release() }))
		if gate, ok := gateOf(opts); ok {
			stream, err = gate.newStream(ctx, c, client, desc, method, opts)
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
