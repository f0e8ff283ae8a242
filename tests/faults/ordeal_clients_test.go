package faults

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	// markerKey is in our cluster, and not in the other.
	markerKey     = "/marker"
	contestPrefix = "/contest/"
	roundGap      = 100 * time.Millisecond
	// ordealLimit ends the clients of a test that has lost its way.
	ordealLimit = 8 * time.Minute
)

// A worker is a client that does one thing again and again.
type worker struct {
	name  string
	round func(context.Context) error
	// lastServed is when the last round that succeeded began.
	lastServed atomic.Pointer[time.Time]
}

// startClients returns once every client has been served.
func (o *ordeal) startClients() (stop func()) {
	// A round is never cut short, so that it leaves nothing behind.
	rounds, abandon := context.WithTimeout(o.t.Context(), ordealLimit)
	working, finish := context.WithCancel(rounds)
	var running sync.WaitGroup
	stop = func() { finish(); running.Wait(); abandon() }
	o.t.Cleanup(stop)

	var lockHolders, mutexHolders, leaders atomic.Int64
	for i, proxy := range o.proxies {
		// No call has a deadline, so only an answer ends it.
		conn := rig.Conn(o.t, proxy.Addr, grpc.WithUnaryInterceptor(o.requireAnswer))
		for name, round := range map[string]func(context.Context) error{
			"writer": o.writeAndRead(conn), "holder": o.keepAlive(rounds, conn, i == shedder),
			"locker": o.contest(conn, &lockHolders, takeLock), "candidate": o.contest(conn, &leaders, campaign),
			"session": o.lockInSession(rig.Client(o.t, proxy.Addr), &mutexHolders),
		} {
			w := &worker{name: fmt.Sprintf("the %s at proxy %d", name, i), round: round}
			o.workers = append(o.workers, w)
			running.Go(func() {
				for wake.Sleep(working, roundGap) {
					if began := time.Now(); w.round(rounds) == nil {
						w.lastServed.Store(&began)
					}
				}
			})
		}
		running.Go(func() { o.holdToReadiness(working, proxy) })
	}
	o.awaitRecovery()
	return stop
}

func (o *ordeal) requireAnswer(ctx context.Context, method string, req, resp any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	began := time.Now()
	err := invoke(ctx, method, req, resp, conn, opts...)
	assert.Less(o.t, o.waited(began), recovery, "%s was answered late, with %v", method, err)
	return err
}

func (o *ordeal) writeAndRead(conn *grpc.ClientConn) func(context.Context) error {
	kv := pb.NewKVClient(conn)
	return func(ctx context.Context) error {
		if _, err := kv.Put(ctx, &pb.PutRequest{Key: []byte(prefix + "ordeal")}); err != nil {
			return err
		}
		marker, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte(markerKey)})
		if err == nil {
			assert.Len(o.t, marker.Kvs, 1, "a read reached the other etcd")
		}
		return err
	}
}

// keepAlive renews one lease, which may not end. Nor may its stream, unless the proxy sheds that.
func (o *ordeal) keepAlive(ctx context.Context, conn *grpc.ClientConn, sheds bool) func(context.Context) error {
	leases := pb.NewLeaseClient(conn)
	lease, err := leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 15})
	require.NoError(o.t, err)
	stream, err := leases.LeaseKeepAlive(ctx)
	require.NoError(o.t, err)
	return func(ctx context.Context) error {
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: lease.ID}) // Recv has the reason.
		resp, err := stream.Recv()
		if sheds && strings.HasSuffix(status.Convert(err).Message(), "connect again") {
			if next, err := leases.LeaseKeepAlive(ctx, grpc.WaitForReady(true)); err == nil {
				stream = next
			}
			return err
		}
		if ctx.Err() == nil && (!assert.NoError(o.t, err) || !assert.Positive(o.t, resp.TTL, "a lease that was kept alive has ended")) {
			<-ctx.Done()
		}
		return err
	}
}

func takeLock(ctx context.Context, conn *grpc.ClientConn, lease int64) error {
	_, err := v3lockpb.NewLockClient(conn).Lock(ctx, &v3lockpb.LockRequest{Name: []byte(contestPrefix + "lock"), Lease: lease})
	return err
}

func campaign(ctx context.Context, conn *grpc.ClientConn, lease int64) error {
	_, err := v3electionpb.NewElectionClient(conn).Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte(contestPrefix + "election"), Lease: lease})
	return err
}

// contest wins a lock or an election, holds it for a moment, and gives it up. Its lease
// outlasts the test, so a call that hangs would stop the queue for good.
func (o *ordeal) contest(conn *grpc.ClientConn, holders *atomic.Int64, win func(context.Context, *grpc.ClientConn, int64) error) func(context.Context) error {
	leases := pb.NewLeaseClient(conn)
	return func(ctx context.Context) error {
		lease, err := leases.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(ordealLimit.Seconds())})
		if err != nil {
			return err
		}
		if err = win(ctx, conn, lease.ID); err == nil {
			o.holdAlone(ctx, holders)
		}
		revoke(ctx, leases, lease.ID)
		return err
	}
}

// lockInSession is contest with clientv3's own mutex, on a lease that lasts only while clientv3 renews it.
func (o *ordeal) lockInSession(client *clientv3.Client, holders *atomic.Int64) func(context.Context) error {
	return func(ctx context.Context) error {
		session, err := concurrency.NewSession(client, concurrency.WithTTL(int(ordealTTL.Seconds())), concurrency.WithContext(ctx))
		if err != nil {
			return err
		}
		if err = concurrency.NewMutex(session, contestPrefix+"mutex").Lock(ctx); err == nil {
			o.holdAlone(ctx, holders)
		}
		assert.NotErrorIs(o.t, err, concurrency.ErrSessionExpired)
		session.Orphan()
		revoke(ctx, pb.NewLeaseClient(client.ActiveConnection()), int64(session.Lease()))
		return err
	}
}

func (o *ordeal) holdAlone(ctx context.Context, holders *atomic.Int64) {
	assert.EqualValues(o.t, 1, holders.Add(1), "it is held twice")
	wake.Sleep(ctx, 2*roundGap)
	holders.Add(-1)
}

// revoke tries until the lease is gone. A call that failed may have left its key in a queue, as on etcd.
func revoke(ctx context.Context, leases pb.LeaseClient, id int64) {
	for {
		_, err := leases.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id})
		if err == nil || upstream.Is(err, rpctypes.ErrGRPCLeaseNotFound) || !wake.Sleep(ctx, roundGap) {
			return
		}
	}
}
