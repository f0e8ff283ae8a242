package access

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A chain puts proxies before etcd, and returns the address for clients and
// that of the outermost Caddy. Cluster is more lines for each etcd block.
type chain func(t *testing.T, etcd, cluster string) (addr string, outermost *rig.Proxy)

var chains = map[string]chain{
	"grpc-proxy in front": func(t *testing.T, etcd, cluster string) (string, *rig.Proxy) {
		proxy := startProxy(t, etcd, cluster, "reads mirror")
		return rig.StartGRPCProxy(t, []string{proxy.Addr}).Addr, proxy
	},
	"grpc-proxy as the upstream": func(t *testing.T, etcd, cluster string) (string, *rig.Proxy) {
		proxy := startProxy(t, rig.StartGRPCProxy(t, []string{etcd}).Addr, cluster, "reads mirror")
		return proxy.Addr, proxy
	},
	"two tiers": func(t *testing.T, etcd, cluster string) (string, *rig.Proxy) {
		proxy := startProxy(t, startProxy(t, etcd, cluster, "reads mirror").Addr, cluster, "reads mirror")
		return proxy.Addr, proxy
	},
}

func TestAChainServesHistoryWatchesAndRecipesFromOneWatchOnEtcd(t *testing.T) {
	t.Parallel()
	for name, build := range chains {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
			admin := etcd.Client()
			first := rig.Put(t, admin, "k0", "old")
			addr, proxy := build(t, etcd.Addr, "")
			client := rig.Client(t, addr)

			var watches []clientv3.WatchChan
			for i := range 20 {
				watches = append(watches, watching(t, client, fmt.Sprint("k", i), clientv3.WithRev(first+1)))
			}
			var last int64
			for i, watch := range watches {
				key := fmt.Sprint("k", i)
				last = rig.Put(t, admin, key, "new")
				require.Equal(t, []string{"PUT " + key + "=new"}, events(t, watch, 1))
			}
			require.Equal(t, []string{"PUT k0=old", "PUT k0=new"}, events(t, client.Watch(ctx, "k0", clientv3.WithRev(first)), 2))
			// grpc-proxy has two watches of its own, by which it notices a lost leader.
			rig.Eventually(t, "etcd to hold one watch for them all", func() bool { return etcd.Metric("etcd_debugging_mvcc_watcher_total") <= 3 })

			rig.Must(t)(client.Compact(ctx, last))
			require.Equal(t, last, (<-rig.Client(t, addr).Watch(ctx, "k0", clientv3.WithRev(first))).CompactRevision)
			requireRecipesWork(t, addr)
			requireVersionOf(t, etcd, proxy)
			require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))
		})
	}
}

func TestAChainGivesNoCallerMoreThanEtcdWould(t *testing.T) {
	t.Parallel()
	for name, build := range chains {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
			admin := etcd.Client()
			addUser(t, admin, "alice", rig.ReadWrite("a"))
			addUser(t, admin, "bob", rig.ReadWrite("b"))
			// grpc-proxy's health check is anonymous, so auth comes on afterwards.
			addr, proxy := build(t, etcd.Addr, credential("mirror"))
			rig.EnableAuth(t, admin, password("root"), mirrorUser)
			conn, caddy := rig.Conn(t, addr), rig.Conn(t, proxy.Addr)
			rig.Eventually(t, "auth to be on", func() bool { return watchVerdict(ctx, caddy, "a", "") == anonymous })

			alice, bob := as(ctx, login(t, conn, "alice")), as(ctx, login(t, conn, "bob"))
			client := clientAs(t, addr, "alice")
			rev := rig.Put(t, client, "a", "1")
			require.Equal(t, []string{"PUT a=1"}, events(t, client.Watch(ctx, "a", clientv3.WithRev(rev)), 1))
			require.Contains(t, watchVerdict(bob, conn, "a", ""), "permission denied")
			require.Contains(t, watchVerdict(ctx, conn, "a", ""), "user name is empty")
			require.Contains(t, readVerdict(bob, conn, "a", ""), "permission denied")
			require.Equal(t, allowed, readVerdict(alice, conn, "a", ""))
			if addr == proxy.Addr {
				// In front, grpc-proxy would answer these from its own cache.
				require.Contains(t, readVerdict(bob, conn, "a", ""), "permission denied")
				require.Contains(t, readVerdict(ctx, conn, "a", ""), "user name is empty")
			}
		})
	}
}

func TestANamespacedProxyIsRefusedAsAnUpstream(t *testing.T) {
	t.Parallel()
	inner := startProxy(t, rig.StartQuickEtcd(t).Addr, "", "namespace /ns/")
	outer := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{inner.Addr}, NoWait: true})
	rig.Eventually(t, "the status to blame the namespace", func() bool {
		reason := outer.Reason()
		return strings.Contains(reason, "namespace")
	})
}

func TestAReadOnlyProxyCanBeAnUpstream(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	admin := etcd.Client()
	first := rig.Put(t, admin, "a", "1")
	rig.Put(t, admin, "a", "2")
	outer := startProxy(t, startProxy(t, etcd.Addr, "", "read_only").Addr, "", "")
	watch := watching(t, rig.Client(t, outer.Addr), "a", clientv3.WithRev(first))
	rig.Put(t, admin, "a", "3")
	require.Equal(t, []string{"PUT a=1", "PUT a=2", "PUT a=3"}, events(t, watch, 3))
}
