package dropin

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func joinGroup(t *testing.T, options rig.ProxyOptions, group string) *rig.Proxy {
	proxy := rig.StartProxy(t, options)
	options.Handler = fmt.Sprintf("advertise %s\nadvertise_group %s", proxy.Addr, group)
	require.NoError(t, proxy.Reconfigure(options))
	return proxy
}

func urlsOf(proxies ...*rig.Proxy) (urls []string) {
	for _, p := range proxies {
		urls = append(urls, "http://"+p.Addr)
	}
	slices.Sort(urls)
	return urls
}

func awaitEndpoints(t *testing.T, client *clientv3.Client, proxies ...*rig.Proxy) {
	t.Helper()
	want := urlsOf(proxies...)
	rig.Eventually(t, fmt.Sprint("the client's endpoints to be ", want), func() bool {
		return slices.Equal(want, slices.Compact(slices.Sorted(slices.Values(client.Endpoints()))))
	})
}

func syncingClient(t *testing.T, addr string) *clientv3.Client {
	return rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, AutoSyncInterval: 100 * time.Millisecond})
}

func TestASyncingClientOutlivesAnyTwoProxiesOfThree(t *testing.T) {
	t.Parallel()
	for survivor := range 3 {
		t.Run(fmt.Sprint("proxy ", survivor, " is left"), func(t *testing.T) {
			etcd := newCluster(t, 1).Members[0]
			options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}}
			proxies := []*rig.Proxy{joinGroup(t, options, "edge"), joinGroup(t, options, "edge"), joinGroup(t, options, "edge")}
			client := syncingClient(t, proxies[0].Addr)
			awaitEndpoints(t, client, proxies...)
			watch := client.Watch(rig.Bounded(t), "a", clientv3.WithCreatedNotify())
			require.True(t, (<-watch).Created)

			for i, p := range proxies {
				if i != survivor {
					p.Kill()
				}
			}
			rig.Put(t, etcd.Client(), "a", "1")
			require.Len(t, (<-watch).Events, 1)
			require.Equal(t, "1", valueOf(t, client, "a"))
			awaitEndpoints(t, client, proxies[survivor])
		})
	}
}

func TestAProxyKeepsItsPlaceOverAReloadAndGivesItUpAtExit(t *testing.T) {
	etcd := newCluster(t, 1).Members[0]
	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}}
	admin := etcd.Client()
	rig.Put(t, admin, "/_etcd/proxies/edge/future", `{"version":2,"client_urls":["http://127.0.0.1:1"]}`)
	rig.Put(t, admin, "/_etcd/proxies/edge/damaged", `{"version":1,"client_urls":[`)
	first, second, other := joinGroup(t, options, "edge"), joinGroup(t, options, "edge"), joinGroup(t, options, "edge/other")
	client := syncingClient(t, first.Addr)
	awaitEndpoints(t, client, first, second)
	awaitEndpoints(t, syncingClient(t, other.Addr), other)
	entries := func() *clientv3.GetResponse {
		resp, err := admin.Get(rig.Bounded(t), "/_etcd/proxies/edge/", clientv3.WithPrefix())
		require.NoError(t, err)
		return resp
	}

	before := entries()
	require.NoError(t, second.Reconfigure(second.Options))
	require.Equal(t, fmt.Sprint(before.Kvs), fmt.Sprint(entries().Kvs))
	require.NoError(t, second.Stop())
	require.Equal(t, before.Count-1, entries().Count)
	awaitEndpoints(t, client, first)
}

func TestAProxyThatMayNotJoinItsGroupSaysWhatToGrant(t *testing.T) {
	etcd := newCluster(t, 1).Members[0]
	for _, command := range [][]string{
		{"role", "add", "mirror"}, {"role", "grant-permission", "mirror", "read", "--prefix", ""},
		{"user", "add", "mirror:secret"}, {"user", "grant-role", "mirror", "mirror"},
	} {
		run(t, "etcdctl", append([]string{"--endpoints", etcd.Addr}, command...)...)
	}
	rig.EnableAuth(t, etcd.Client(), "secret")
	proxy := joinGroup(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "username mirror\npassword secret"}, "edge")
	rig.Eventually(t, "the advice", func() bool { return logs(proxy.Process, "readwrite on --prefix /_etcd/proxies/") })

	root := []string{"--endpoints", etcd.Addr, "--user=root:secret"}
	run(t, "etcdctl", append(root, "role", "grant-permission", "mirror", "readwrite", "--prefix", "/_etcd/proxies/")...)
	want := fmt.Sprintf(`{"version":1,"client_urls":["http://%s"]}`+"\n", proxy.Addr)
	rig.Eventually(t, "the proxy to join", func() bool {
		return run(t, "etcdctl", append(root, "get", "--prefix", "/_etcd/proxies/edge/", "--print-value-only")...) == want
	})
}
