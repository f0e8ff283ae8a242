package fleet

import (
	"maps"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestADrainIsSpreadOverTheShutdownDelay(t *testing.T) {
	t.Parallel()
	const delay = 9 * time.Second
	etcd := rig.StartQuickEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Global: "shutdown_delay " + delay.String()})
	var watchers []*watcher
	for range 100 {
		watchers = append(watchers, watch(t, rig.Conn(t, proxy.Addr)))
	}
	// A reload moves nobody, and the next config drains the streams of the last.
	proxy.Change(func(o *rig.ProxyOptions) { o.Handler = "max_watches 1000" })
	for _, w := range watchers[:50] {
		rig.Must(t)(pb.NewKVClient(w.conn).Range(rig.Bounded(t), &pb.RangeRequest{Key: []byte("key")}))
	}

	began := time.Now()
	require.NoError(t, proxy.Stop())
	inSecond := map[time.Duration]int{}
	for _, w := range watchers {
		after := w.requireMoved(t).Sub(began)
		require.Greater(t, after, delay/3, "the balancer would have sent it back")
		inSecond[after.Truncate(time.Second)]++
	}
	require.Less(t, slices.Max(slices.Collect(maps.Values(inSecond))), 45, inSecond)
}

func TestAClientThatIsDrainedGoesElsewhereBeforeTheExit(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	old := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Global: "shutdown_delay 12s"})
	next := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	balancer := rig.NewLink(t, old.Addr)
	var members []*member
	for range 20 {
		members = append(members, join(t, balancer.Addr, 5))
	}
	balancer.Retarget(next.Addr)
	var stopping errgroup.Group
	stopping.Go(old.Stop)
	direct := etcd.Client()
	rig.Eventually(t, "half of the clients to move", func() bool {
		rig.Put(t, direct, "key", "")
		return next.Metric("caddy_etcd_watches") >= 10
	})
	require.True(t, old.Running())
	require.NoError(t, stopping.Wait())
	requireWhole(t, direct, members...)
}

func TestOldConnectionsAreMovedAndTheLoadEvensOut(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	wrapper := func(option string) string {
		return "servers {\nprotocols h1 h2 h2c\nlistener_wrappers {\netcd {\n" + option + "\n}\n}\n}"
	}
	full := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Global: wrapper("max_connections 1000")})
	empty := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	balancer := rig.NewLink(t, full.Addr)
	var members []*member
	for range 20 {
		members = append(members, join(t, balancer.Addr, 5))
	}
	// A lock's waiter cannot resume, so it keeps its connection.
	direct, ctx := etcd.Client(), rig.Bounded(t)
	held, err := v3lockpb.NewLockClient(direct.ActiveConnection()).Lock(ctx, &v3lockpb.LockRequest{Name: []byte("lock")})
	require.NoError(t, err)
	locks := v3lockpb.NewLockClient(rig.Conn(t, full.Addr))
	var waiter errgroup.Group
	waiter.Go(func() error {
		_, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: []byte("lock")})
		return err
	})

	balancer.Balance(full.Addr, empty.Addr)
	full.Change(func(o *rig.ProxyOptions) { o.Global = wrapper("max_connection_age 2s") })
	rig.Eventually(t, "every client to come to the proxy that keeps it", func() bool {
		rig.Put(t, direct, "key", "")
		return empty.Metric("caddy_etcd_watches") == 20 && full.Metric("caddy_etcd_connections") == 1
	})
	requireWhole(t, direct, members...)
	rig.Must(t)(direct.Delete(ctx, string(held.Key)))
	require.NoError(t, waiter.Wait())

	options := full.Options
	options.Global = wrapper("max_connection_age 10ms")
	require.ErrorContains(t, full.Reconfigure(options), "max_connection_age must be at least 1s")
}

func TestDisconnectClosesAClientsConnections(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	from := func(host byte) *grpc.ClientConn { return rig.Conn(t, proxy.Addr, rig.From(net.IPv4(127, 0, 0, host))) }
	busy, idle, bystander := watch(t, from(2)), from(2), watch(t, from(3))
	rig.Must(t)(pb.NewKVClient(idle).Range(rig.Bounded(t), &pb.RangeRequest{Key: []byte("key")}))
	client := join(t, proxy.Addr, 5)

	proxy.Run("disconnect", "ip:127.0.0.2")
	proxy.Run("disconnect", "ip:127.0.0.1")
	busy.requireMoved(t)
	rig.Eventually(t, "the connections to close", func() bool {
		return busy.conn.GetState() != connectivity.Ready && idle.GetState() != connectivity.Ready && client.dials.Load() == 2
	})
	requireWhole(t, etcd.Client(), client)
	require.True(t, bystander.isOpen())
	require.Equal(t, connectivity.Ready, bystander.conn.GetState())
}
