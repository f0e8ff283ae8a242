package fleet

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestTheClientsOfAProxyThatHasLostEtcdMoveInTime(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	lost, link := startBehind(t, etcd, "shed_after 8s")
	well := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	balancer := rig.NewLink(t, lost.Addr)
	var members []*member
	for range 10 {
		members = append(members, join(t, balancer.Addr, 10))
	}
	raw := watch(t, rig.Conn(t, balancer.Addr))

	cutAt := time.Now()
	link.Cut()
	direct := etcd.Client()
	rig.Put(t, direct, "key", "meanwhile")
	rig.Eventually(t, "the proxy to fail its check", func() bool { return !lost.Ready() })
	balancer.Retarget(well.Addr)
	require.Greater(t, raw.requireMoved(t).Sub(cutAt), 8*time.Second)
	// By then a lease that was not renewed has ended.
	time.Sleep(time.Until(cutAt.Add(11 * time.Second)))
	requireWhole(t, direct, members...)
}

func TestNoStreamIsShedWithTheOptionOff(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	proxy, link := startBehind(t, etcd, "shed_after 1s")
	kept := watch(t, rig.Conn(t, proxy.Addr))
	var patient string
	proxy.Change(func(o *rig.ProxyOptions) { o.Handler, patient = "shed_after off", o.AddSite(t, "shed_after 3s") })
	shed := watch(t, rig.Conn(t, patient))
	link.Cut()
	shed.requireMoved(t)
	require.True(t, kept.isOpen())
}

func TestAClusterWithoutALeaderIsNotLost(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{})
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints()[:1], Handler: "shed_after 2s"})
	w := watch(t, rig.Conn(t, proxy.Addr))
	etcd.Members[1].Kill()
	etcd.Members[2].Kill()
	rig.Eventually(t, "the proxy to miss the leader", func() bool { return strings.Contains(proxy.Reason(), "no leader") })
	time.Sleep(5 * time.Second)
	require.True(t, w.isOpen())
	etcd.Members[0].Kill()
	w.requireMoved(t)
}

func TestAWholeOutageIsNoStormOfHandshakes(t *testing.T) {
	t.Parallel()
	const outage = 15 * time.Second
	etcd := rig.StartQuickEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Handler: "shed_after 1s"})
	holder := join(t, proxy.Addr, 60)
	var dials atomic.Int64
	kv := pb.NewKVClient(rig.Conn(t, proxy.Addr, counting(&dials)))

	etcd.Kill()
	for began := time.Now(); time.Since(began) < outage; time.Sleep(20 * time.Millisecond) {
		_, err := kv.Range(rig.Bounded(t), &pb.RangeRequest{Key: []byte("key")})
		require.Equal(t, codes.Unavailable, status.Code(err))
	}
	require.Greater(t, dials.Load(), int64(1), "a refused client is to try elsewhere")
	require.LessOrEqual(t, max(dials.Load(), holder.dials.Load()), int64(5))
	etcd.Restart()
	etcd.WaitReady()
	requireWhole(t, etcd.Client(), holder)
}
