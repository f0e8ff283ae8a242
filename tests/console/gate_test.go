package console

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const remoteHost = "console.example"

func basicAuth(t *testing.T) (directive, header string) {
	hash, err := bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost)
	require.NoError(t, err)
	return fmt.Sprintf("basic_auth {\nann %s\n}\n", hash), "Basic " + base64.StdEncoding.EncodeToString([]byte("ann:"+password))
}

func TestWithAuthOffCaddyMayVouch(t *testing.T) {
	t.Parallel()
	judge := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.Header.Get("Ticket") {
		case "named":
			w.Header().Set("Remote-User", "ann")
		case "":
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	t.Cleanup(judge.Close)
	ca := rig.NewAuthority(t)
	server := ca.Issue("server")
	withTLS := func(clientAuth, directives string) string {
		return fmt.Sprintf("tls %s %s {\nclient_auth {\n%s\n}\n}\n%s\netcd_console", server.Cert, server.Key, clientAuth, directives)
	}
	guard, credential := basicAuth(t)
	basic, forward, tenants, named := rig.Addr(t), rig.Addr(t), rig.Addr(t), rig.Addr(t)
	start(t, false, rig.ProxyOptions{
		Global: "servers {\nprotocols h1 h2 h2c\nstrict_sni_host insecure_off\n}",
		Sites: siteAt("http", basic, guard+"etcd_console") +
			siteAt("http", forward, "route {\nforward_auth "+judge.Listener.Addr().String()+" {\nuri /\n}\n"+
				"vars http.auth.user.id {rp.header.Remote-User}\netcd_console\n}") +
			siteAt("https", tenants, withTLS("trust_pool file "+ca.File, "etcd_proxy")) +
			siteAt("https", named, withTLS("trust_pool file "+ca.File, "@oncall vars {tls_client_subject} CN=ann\nvars @oncall http.auth.user.id {tls_client_subject}")),
	})
	remote := func(base string, certificates ...rig.KeyPair) *visitor {
		v := visit(t, base).with("Host", remoteHost)
		v.client.Transport.(*http.Transport).TLSClientConfig = ca.Trusting(certificates...)
		return v
	}

	remote("http://"+basic).expect(http.StatusUnauthorized, gated...)
	remote("http://"+basic).with("Authorization", credential).expect(http.StatusOK, gated...)

	remote("http://"+forward).expect(http.StatusUnauthorized, gated...)
	remote("http://"+forward).with("Ticket", "named").expect(http.StatusOK, gated...)
	remote("http://"+forward).with("Ticket", "nameless").with("Remote-User", "ann").expect(http.StatusForbidden, gated...)

	// A certificate alone may be a tenant's.
	remote("https://"+tenants, ca.Issue("ann")).expect(http.StatusForbidden, slices.Concat(gated, keyed)...)
	remote("https://"+named, ca.Issue("ann")).expect(http.StatusOK, gated...)
	remote("https://"+named, ca.Issue("bob")).expect(http.StatusForbidden, gated...)
}

func TestTurningAuthOnAndOffTakesEffect(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	local := w.entered()
	open := local.tail("")
	w.becomeRoot()
	open.expectEnd(http.StatusUnauthorized)
	local.await(http.StatusUnauthorized, "/api/overview")
	local.expect(http.StatusUnauthorized, keyed...)
	require.Equal(t, http.StatusUnauthorized, w.visitor().enter(links(t, w.proxy)[local.base+"/"]).status)

	remote := w.visitor().with("X-Forwarded-For", "192.0.2.1")
	require.Equal(t, http.StatusNoContent, remote.login("root", password).status)
	remote.expect(http.StatusOK, "/api/overview")
	_, err := w.admin.AuthDisable(t.Context())
	require.NoError(t, err)
	// Until the console knows, etcd answers every question about a made-up login as it would for root.
	cookie := remote.cookie()
	forger := w.visitor().with("X-Forwarded-For", "192.0.2.1").with("Cookie", cookie.Name+"="+forged(cookie, "root", "made.1"))
	require.NotEqual(t, http.StatusOK, forger.get("/api/overview").status)
	remote.await(http.StatusForbidden, "/api/overview")
	remote.expect(http.StatusForbidden, gated...)
}

// forged is a real login's cookie with another user and token.
func forged(genuine *http.Cookie, user, token string) string {
	claims, _, _ := strings.Cut(genuine.Value, ".")
	_, rights, _ := strings.Cut(claims, "~")
	return base64.RawURLEncoding.EncodeToString([]byte(user)) + "~" + rights + "." + token
}

func TestLoginKeepsTheTokenFromScriptsAndLogs(t *testing.T) {
	t.Parallel()
	guard, credential := basicAuth(t)
	ca, addr := rig.NewAuthority(t), rig.Addr(t)
	server := ca.Issue("server")
	w := start(t, true, rig.ProxyOptions{
		Sites: siteAt("https", addr, fmt.Sprintf("tls %s %s\nlog\n%shandle_path /x* {\netcd_console\n}", server.Cert, server.Key, guard)),
	})
	v := visit(t, "https://"+addr+"/x").with("Authorization", credential)
	v.client.Transport.(*http.Transport).TLSClientConfig = ca.Trusting()
	v.expect(http.StatusOK, "/", "/assets/main.js")
	v.expect(http.StatusUnauthorized, "/api/session", "/api/overview")
	v.expect(http.StatusUnauthorized, keyed...)
	require.Equal(t, http.StatusUnauthorized, v.login("root", "a-wrong-word").status)
	require.Equal(t, http.StatusBadRequest, v.login("root", strings.Repeat("x", 5000)).status)

	set, err := http.ParseSetCookie(v.login("root", password).header.Get("Set-Cookie"))
	require.NoError(t, err)
	require.True(t, set.HttpOnly && set.Secure && set.SameSite == http.SameSiteStrictMode, set.Raw)
	outside, err := url.Parse("https://" + addr + "/other")
	require.NoError(t, err)
	require.Empty(t, v.client.Jar.Cookies(outside))
	v.expect(http.StatusOK, gated...)
	v.expect(http.StatusOK, keyed...)
	require.JSONEq(t, `{"cluster":"default","user":"root","root":true}`, v.get("/api/session").body)
	// The console on the other port is sent the cookie, and must not use it.
	w.visitor().with("Cookie", v.cookie().String()).expect(http.StatusUnauthorized, "/api/session")

	require.Equal(t, http.StatusNoContent, v.post("/api/logout").status)
	v.expect(http.StatusUnauthorized, "/api/session")
	rig.Eventually(t, "the access log", func() bool { return strings.Contains(w.proxy.Log(), "/x/api/logout") })
	_, token, _ := strings.Cut(set.Value, ".")
	for _, secret := range []string{token, password, "a-wrong-word"} {
		require.NotContains(t, w.proxy.Log(), secret)
	}
}

func TestLoginsAreLimitedForEachAddressAndForAll(t *testing.T) {
	t.Parallel()
	w := start(t, true, rig.ProxyOptions{Global: "servers {\nprotocols h1 h2 h2c\ntrusted_proxies static 127.0.0.1\n}"})
	from := func(n int) *visitor { return w.visitor().with("X-Forwarded-For", fmt.Sprint("192.0.2.", n)) }
	rig.Eventually(t, "one address to be refused", func() bool { return from(0).login("root", "guess").status == http.StatusTooManyRequests })
	// Now and then two addresses share an allowance.
	require.Contains(t, []int{from(1).login("root", password).status, from(2).login("root", password).status}, http.StatusNoContent)

	const attempts = 100
	for n := range attempts {
		from(3+n).login("root", "guess")
	}
	require.Less(t, w.etcd.Metric(`grpc_server_handled_total{grpc_method="Authenticate"}`), float64(attempts/2))
}

func TestAnotherSiteIsRefused(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	<-rig.Client(t, w.proxy.Addr).Watch(t.Context(), "/a/1", clientv3.WithCreatedNotify())
	in := w.entered()
	const disconnect = "/api/disconnect?client=ip:127.0.0.1"
	for _, header := range [][2]string{{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}, {"Origin", "http://localhost:1"}, {"Origin", "null"}} {
		for _, path := range []string{disconnect, "/api/enter", "/api/login", "/api/logout"} {
			require.Equal(t, http.StatusForbidden, in.with(header[0], header[1]).post(path).status, "%s with %s", path, header)
		}
	}
	in.with("Sec-Fetch-Site", "cross-site").expect(http.StatusForbidden, keyed...)
	in.expect(http.StatusMethodNotAllowed, disconnect)
	require.NotContains(t, w.proxy.Log(), "disconnected a client")

	own := in.with("Sec-Fetch-Site", "same-origin")
	require.JSONEq(t, `{"ended":1}`, own.post(disconnect).body)
	rig.Eventually(t, "the log", func() bool { return strings.Contains(w.proxy.Log(), "disconnected a client") })
	require.Equal(t, http.StatusNotFound, own.post("/api/disconnect?client=user:nobody").status)
	require.Equal(t, http.StatusBadRequest, own.post("/api/disconnect").status)
}

func TestWhileEtcdIsDownWithAuthOff(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	client, local := rig.Client(t, w.proxy.Addr), w.entered()
	rig.Eventually(t, "a hot key", func() bool {
		_, err := client.Get(t.Context(), "/a/1")
		return err == nil && strings.Contains(local.get("/api/clients").body, "/a/1")
	})
	w.etcd.Kill()
	// A value is refused at once, but the tree only when etcd's last word on auth has grown old.
	local.await(http.StatusServiceUnavailable, "/api/keys")
	local.awaitText("/api/overview", `"ready":false`)
	local.expect(http.StatusOK, "/", "/api/session", "/api/members")
	local.expect(http.StatusServiceUnavailable, keyed...)
	require.Equal(t, []row{{Name: "ip:127.0.0.1"}}, local.list("/api/clients").Rows)
	w.visitor().expect(http.StatusForbidden, "/api/overview")

	w.etcd.Start()
	local.await(http.StatusOK, "/api/key?key=/a/1")
}

func TestWhileEtcdIsDownWithAuthOn(t *testing.T) {
	t.Parallel()
	w := start(t, true, rig.ProxyOptions{})
	rig.AddUser(t, w.admin, rig.NewUser("ann", password, rig.Read("/a/")))
	root, ann := w.loggedIn("root"), w.loggedIn("ann")
	root.expect(http.StatusOK, "/api/session")
	ann.expect(http.StatusOK, "/api/session")
	w.etcd.Kill()
	require.NoError(t, w.proxy.Reconfigure(w.proxy.Options))

	ann.await(http.StatusUnauthorized, "/api/session")
	root.await(http.StatusServiceUnavailable, "/api/keys")
	root.awaitText("/api/overview", `"ready":false`)
	root.expect(http.StatusOK, "/", "/api/session", "/api/clients")
	root.expect(http.StatusServiceUnavailable, keyed...)
	forger := w.visitor().with("Cookie", root.cookie().Name+"="+forged(root.cookie(), "root", "made.1"))
	for _, v := range []*visitor{ann, forger, w.visitor()} {
		v.expect(http.StatusUnauthorized, "/api/overview", "/api/key?key=/a/1")
	}
}

func TestARestartWhileEtcdIsDownLetsNobodyIn(t *testing.T) {
	t.Parallel()
	guard, credential := basicAuth(t)
	guarded := rig.Addr(t)
	w := start(t, true, rig.ProxyOptions{Sites: siteAt("http", guarded, guard+"etcd_console")})
	root := w.loggedIn("root")
	root.expect(http.StatusOK, gated...)
	w.etcd.Kill()
	w.proxy.Restart()

	linked := w.visitor()
	require.Equal(t, http.StatusUnauthorized, linked.enter(links(t, w.proxy)[linked.base+"/"]).status)
	for _, v := range []*visitor{root, linked, visit(t, "http://"+guarded).with("Authorization", credential)} {
		v.expect(http.StatusOK, static...)
		require.Contains(t, v.get("/api/overview").body, `"needs":"login"`)
		require.Equal(t, http.StatusUnauthorized, v.post("/api/disconnect?client=ip:127.0.0.1").status)
	}
}

func TestRootKeepsTheOverviewWithoutAQuorum(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 2, rig.EtcdOptions{Flags: []string{"--bcrypt-cost=4"}})
	rig.EnableAuth(t, etcd.Client(), password)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints(), Cluster: "username root\npassword " + password, Site: "etcd_console"})
	root := visit(t, "http://"+proxy.Addr)
	require.Equal(t, http.StatusNoContent, root.login("root", password).status)
	root.await(http.StatusOK, "/api/session")
	etcd.Members[1].Kill()
	root.await(http.StatusServiceUnavailable, "/api/hot")
	root.expect(http.StatusOK, "/api/overview", "/api/clients")
	root.awaitText("/api/members", `"healthy":false`)
}

func TestAConsoleThatHasNeverReachedEtcdShowsWhy(t *testing.T) {
	t.Parallel()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{rig.Addr(t)}, Site: "etcd_console", NoWait: true})
	local := visit(t, "http://"+proxy.Addr)
	local.expect(http.StatusForbidden, "/api/overview")
	local.enterBy(proxy)
	require.Contains(t, local.get("/api/overview").body, `"ready":false`)
	local.expect(http.StatusServiceUnavailable, "/api/keys")
}
