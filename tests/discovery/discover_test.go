package discovery

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// memory waits until the proxy's one stored file holds text, and returns its path.
func memory(t *testing.T, proxy *rig.Proxy, text string) (file string) {
	t.Helper()
	rig.Eventually(t, "the proxy to remember "+text, func() bool {
		files, err := filepath.Glob(filepath.Join(proxy.DataDir, "etcd", "members", "*.json"))
		require.NoError(t, err)
		for _, file = range files {
			if stored, err := os.ReadFile(file); err == nil && strings.Contains(string(stored), text) {
				return true
			}
		}
		return false
	})
	return file
}

// requireServes checks that the proxy is in front of this member's cluster.
func requireServes(t *testing.T, proxy *rig.Proxy, member *rig.Joiner) {
	t.Helper()
	member.WaitReady()
	ctx := rig.Bounded(t)
	_, err := rig.Client(t, member.Addr).Put(ctx, "witness", member.Addr)
	require.NoError(t, err)
	client := rig.Client(t, proxy.Addr)
	rig.Eventually(t, "the proxy to serve the cluster", func() bool {
		if !proxy.Ready() {
			return false
		}
		got, err := client.Get(ctx, "witness")
		return err == nil && len(got.Kvs) == 1 && string(got.Kvs[0].Value) == member.Addr
	})
}

func TestAProxyWaitsForItsClusterAndOutlivesTheToken(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	d := startOn(t, store, "")
	token := d.Mint(3)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "discover " + token + " " + d.Addr, NoWait: true})
	rig.Eventually(t, "the proxy to watch the token", func() bool { return d.Metric("caddy_etcd_watches") == 1 })
	require.False(t, proxy.Ready())
	d.Restart()
	d.WaitReady()

	members := []*rig.Joiner{join(t, d, token, "a"), join(t, d, token, "b"), join(t, d, token, "c")}
	requireServes(t, proxy, members[0])
	require.Len(t, listV2(t, d, token), 3)
	for _, m := range members {
		memory(t, proxy, m.Addr)
	}

	_, err := store.Client().Put(rig.Bounded(t), storedRoot(token)+"/_config/meta", `{"format":2,"expires":"2020-01-01T00:00:00Z"}`)
	require.NoError(t, err)
	waitExpired(t, d, token)
	members[0].Kill()
	proxy.Restart()
	requireServes(t, proxy, members[1])

	d.Kill()
	proxy.Restart()
	requireServes(t, proxy, members[2])
	require.NotContains(t, proxy.Log(), token)
}

func TestAReloadToAnotherTokenMovesToItsCluster(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	first, second := d.Mint(1), d.Mint(1)
	a, b := join(t, d, first, "a"), join(t, d, second, "b")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "discover {env.TOKEN_URL}", Env: []string{"TOKEN_URL=" + d.URL + "/" + first}})
	requireServes(t, proxy, a)

	// Nothing listens at the first address, and the second has a path.
	require.NoError(t, proxy.Reconfigure(rig.ProxyOptions{Cluster: fmt.Sprintf("discover %s %s %s/prefix", second, rig.Addr(t), d.URL)}))
	requireServes(t, proxy, b)
	require.NotEqual(t, memory(t, proxy, a.Addr), memory(t, proxy, b.Addr))
}

func TestAProxyDiscoversOverTLS(t *testing.T) {
	t.Parallel()
	cert := newCertificate(t)
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Site: cert.directive(), TLS: cert.trust})
	options := func(token string) rig.ProxyOptions {
		return rig.ProxyOptions{Cluster: fmt.Sprintf("discover %s %s\ntls {\nca %s\ncert %[3]s\nkey %s\n}", token, d.Addr, cert.cert, cert.key)}
	}
	token, client, peer := d.Mint(1), "https://"+rig.Addr(t), "https://"+rig.Addr(t)
	join(t, d, token, "secure", "--discovery-cacert="+cert.cert,
		"--listen-client-urls="+client, "--advertise-client-urls="+client, "--cert-file="+cert.cert, "--key-file="+cert.key,
		"--listen-peer-urls="+peer, "--initial-advertise-peer-urls="+peer, "--peer-cert-file="+cert.cert, "--peer-key-file="+cert.key,
		"--peer-client-cert-auth", "--peer-trusted-ca-file="+cert.cert)
	proxy := rig.StartProxy(t, options(token))
	_, err := rig.Client(t, proxy.Addr).Put(rig.Bounded(t), "k", "v")
	require.NoError(t, err)

	plain := d.Mint(1)
	join(t, d, plain, "plain", "--discovery-cacert="+cert.cert)
	require.NoError(t, proxy.Reconfigure(options(plain)))
	waitLogged(t, proxy.Caddy, "with a tls block they must be https")
	rig.Eventually(t, "the proxy to be unready", func() bool { return !proxy.Ready() })
}

func TestAProxyReportsAnUnknownTokenAndKeepsTryingItsStorage(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "discover " + unknownToken + " " + d.URL, NoWait: true})
	waitLogged(t, proxy.Caddy, "does not know the token")
	status, _ := proxy.GetSite("/readyz")
	require.Equal(t, http.StatusServiceUnavailable, status)

	file := filepath.Join(proxy.DataDir, unknownTokensMemory)
	require.NoError(t, os.MkdirAll(filepath.Dir(file), 0o700))
	require.NoError(t, os.WriteFile(file, []byte(`{"format":2}`), 0o600))
	proxy.Restart()
	waitLogged(t, proxy.Caddy, "they have format 2")
	require.NoError(t, os.WriteFile(file, fmt.Appendf(nil, `{"format":1,"client_urls":["http://%s"],"peer_urls":[]}`, startStore(t).Addr), 0o600))
	proxy.WaitReady()
	require.NotContains(t, proxy.Log(), unknownToken)
}
