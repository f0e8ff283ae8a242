package connections

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAConnectionOutlastsReloadsAndGetsTheNewRoutes(t *testing.T) {
	t.Parallel()
	addr := rig.Addr(t)
	cert, key, roots := rig.SelfSigned(t, "proxy")
	secureSite := func(handler string) string {
		return fmt.Sprintf("https://%s {\ntls %s %s\netcd_proxy {\n%s\n}\n}\n", addr, cert, key, handler)
	}
	proxy := proxied(t, rig.ProxyOptions{Sites: secureSite("")})
	clients := []*client{dial(t, proxy.Addr, nil), dial(t, addr, &tls.Config{RootCAs: roots})}

	for i, c := range clients {
		key := fmt.Sprint("key", i)
		stream := c.watch(rig.Bounded(t), key)
		proxy.Change(func(o *rig.ProxyOptions) {
			o.Sites = secureSite("") + "http://" + rig.Addr(t) + " {\nrespond other\n}"
		})
		c.requireEvent(stream, key)

		// The port is taken, so this config fails after it has been provisioned.
		broken := proxy.Options
		broken.Handler, broken.Sites = "read_only", secureSite("read_only")+"http://"+broken.Endpoints[0]+" {\nrespond other\n}"
		require.ErrorContains(t, proxy.Reconfigure(broken), "address already in use")
		rig.Eventually(t, "the old routes to be back", func() bool { return c.put("other") == nil })
		c.requireEvent(stream, key)
	}

	proxy.Change(func(o *rig.ProxyOptions) { o.Handler, o.Sites = "read_only", secureSite("read_only") })
	for _, c := range clients {
		require.Equal(t, codes.PermissionDenied, status.Code(c.put("key")))
		require.EqualValues(t, 1, c.dials.Load())
	}
}

func TestAConnectionIsNotKeptPastTheTermsThatLetItIn(t *testing.T) {
	t.Parallel()
	addr, trusted := rig.Addr(t), filepath.Join(t.TempDir(), "trusted.pem")
	cert, key, roots := rig.SelfSigned(t, "proxy")
	trust := func(name string) *tls.Config {
		certFile, keyFile, _ := rig.SelfSigned(t, name)
		pem, err := os.ReadFile(certFile)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(trusted, pem, 0o600))
		pair, err := tls.LoadX509KeyPair(certFile, keyFile)
		require.NoError(t, err)
		return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}
	}
	site := func(clientAuth string) string {
		port := rig.Port(addr)
		return fmt.Sprintf("https://:%s {\ntls %s %s {\n%s\n}\netcd_proxy\n}\n", port, cert, key, clientAuth)
	}
	const servers = "servers {\nprotocols h1 h2 h2c\nstrict_sni_host insecure_off\n}"
	proxy := proxied(t, rig.ProxyOptions{Global: servers, Sites: site("protocols tls1.2")})
	anonymous := dial(t, addr, &tls.Config{RootCAs: roots})
	require.NoError(t, anonymous.put("key"))

	first := dial(t, addr, trust("first"))
	proxy.Change(func(o *rig.ProxyOptions) { o.Sites = site("client_auth {\ntrust_pool file " + trusted + "\n}") })
	require.Equal(t, codes.Unavailable, status.Code(anonymous.put("key")))
	require.NoError(t, first.put("key"))
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	require.NoError(t, first.put("key"))
	require.EqualValues(t, 1, first.dials.Load())

	// The config is the same, and only the file has changed.
	second := dial(t, addr, trust("second"))
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	require.Equal(t, codes.Unavailable, status.Code(first.put("key")))
	require.NoError(t, second.put("key"))
}

func TestAConnectionIsNotKeptPastAFileThatItsPolicyNames(t *testing.T) {
	t.Parallel()
	addr, allowed := rig.Addr(t), filepath.Join(t.TempDir(), "allowed.pem")
	cert, key, roots := rig.SelfSigned(t, "proxy")
	allow := func(name string) *client {
		certFile, keyFile, _ := rig.SelfSigned(t, name)
		pem, err := os.ReadFile(certFile)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(allowed, pem, 0o600))
		pair, err := tls.LoadX509KeyPair(certFile, keyFile)
		require.NoError(t, err)
		return dial(t, addr, &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}})
	}
	first := allow("first")
	port := rig.Port(addr)
	proxy := proxied(t, rig.ProxyOptions{
		Global: "servers {\nprotocols h1 h2 h2c\nstrict_sni_host insecure_off\n}",
		Sites:  fmt.Sprintf("https://:%s {\ntls %s %s {\nclient_auth {\nmode require\nverifier leaf pem {file.%s}\n}\n}\netcd_proxy\n}", port, cert, key, allowed),
	})
	require.NoError(t, first.put("key"))
	second := allow("second")
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	require.Equal(t, codes.Unavailable, status.Code(first.put("key")))
	require.NoError(t, second.put("key"))
}

func TestAConnectionToASocketFileOutlastsAReload(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "socket") // A test's own directory has too long a name.
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "etcd")
	proxy := proxied(t, rig.ProxyOptions{Sites: fmt.Sprintf("http:// {\nbind unix/%s\netcd_proxy\n}", path)})
	c := dial(t, path, nil)
	for range 3 {
		require.NoError(t, c.put("key"))
		require.NoError(t, proxy.Reconfigure(proxy.Options))
	}
	require.EqualValues(t, 1, c.dials.Load())
}

func TestTheWrapperCanBeAddedAndRemovedUnderAStream(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{GoServer: true})
	c := dial(t, proxy.Addr, nil)
	before := c.watch(rig.Bounded(t), "before")
	proxy.Change(func(o *rig.ProxyOptions) { o.GoServer = false })
	rig.Eventually(t, "the client to connect again", func() bool { return c.put("other") == nil && c.dials.Load() == 2 })
	during := c.watch(rig.Bounded(t), "during")
	awaitMetric(t, proxy, "caddy_etcd_detached_streams", 1)

	proxy.Change(func(o *rig.ProxyOptions) { o.GoServer = true })
	c.requireEvent(before, "before")
	c.requireEvent(during, "during")
	require.NoError(t, proxy.Stop())
	bookmark, err := during.Recv()
	require.NoError(t, err)
	require.Empty(t, bookmark.Events)
	_, err = during.Recv()
	require.ErrorContains(t, err, "shutting down")
}
