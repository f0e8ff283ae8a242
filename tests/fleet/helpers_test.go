package fleet

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestMain(m *testing.M) { rig.RunInTurn(m, 4) }

// A watcher is one raw stream, which hides no end, on a connection of its own.
type watcher struct {
	conn *grpc.ClientConn
	// ended is closed once err and endedAt are set.
	ended   chan struct{}
	err     error
	endedAt time.Time
}

func watch(t *testing.T, conn *grpc.ClientConn) *watcher {
	t.Helper()
	stream, err := pb.NewWatchClient(conn).Watch(rig.Bounded(t))
	require.NoError(t, err)
	require.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("key")}}}))
	rig.Must(t)(stream.Recv())
	w := &watcher{conn: conn, ended: make(chan struct{})}
	go func() {
		defer close(w.ended)
		for w.err == nil {
			_, w.err = stream.Recv()
		}
		w.endedAt = time.Now()
	}()
	return w
}

func (w *watcher) isOpen() bool {
	select {
	case <-w.ended:
		return false
	default:
		return true
	}
}

// requireMoved waits for the stream to end as a client can resume it, and returns when that was.
func (w *watcher) requireMoved(t *testing.T) time.Time {
	t.Helper()
	rig.Eventually(t, "the stream to end", func() bool { return !w.isOpen() })
	require.Equal(t, codes.Unavailable, status.Code(w.err), w.err)
	return w.endedAt
}

// counting returns an option that counts a client's connections.
func counting(dials *atomic.Int64) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		dials.Add(1)
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	})
}

// A member is a real client, which watches "key" and holds a lease.
type member struct {
	events clientv3.WatchChan
	lease  clientv3.LeaseID
	dials  atomic.Int64
}

func join(t *testing.T, addr string, ttl int64) *member {
	t.Helper()
	m, ctx := new(member), rig.Bounded(t)
	client := rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, DialOptions: []grpc.DialOption{counting(&m.dials)}})
	m.events = client.Watch(ctx, "key", clientv3.WithRev(1))
	granted, err := client.Grant(ctx, ttl)
	require.NoError(t, err)
	m.lease = granted.ID
	renewals, err := client.KeepAlive(ctx, m.lease)
	require.NoError(t, err)
	<-renewals
	return m
}

// requireWhole puts the key once more. Each member must have had all of its versions, and have its lease.
func requireWhole(t *testing.T, direct *clientv3.Client, members ...*member) {
	t.Helper()
	last := rig.Put(t, direct, "key", "last")
	for _, m := range members {
		for version, revision := int64(0), int64(0); revision < last; {
			resp, open := <-m.events
			require.True(t, open)
			require.NoError(t, resp.Err())
			for _, event := range resp.Events {
				version++
				require.Equal(t, version, event.Kv.Version)
				revision = event.Kv.ModRevision
			}
		}
		left, err := direct.TimeToLive(rig.Bounded(t), m.lease)
		require.NoError(t, err)
		require.Positive(t, left.TTL, "the lease was lost")
	}
}

// startBehind starts a proxy that has no way to etcd but a link.
func startBehind(t *testing.T, etcd *rig.Etcd, handler string) (*rig.Proxy, *rig.Link) {
	link := rig.NewLink(t, etcd.Addr)
	return rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: "member_sync off", Handler: handler}), link
}
