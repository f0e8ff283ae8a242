package probes

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	chrome = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36"
	// deleteAll is the JSON of a delete of every key.
	deleteAll = `{"key":"AA==","range_end":"AA=="}`
)

// withEveryHandler adds an HTTP watch and a discovery service to the proxy's site.
const withEveryHandler = "etcd_watch /live /config/\nhandle_path /discovery/* {\netcd_discovery\n}\n"

func TestAnotherSitesPageCanChangeNothing(t *testing.T) {
	p := newPair(t, 1)
	const other, served, refused = "http://other.test", http.StatusOK, http.StatusForbidden
	site := "http://" + p.proxy.Addr
	p.proxy.Change(func(o *rig.ProxyOptions) { o.Site = withEveryHandler })
	status, token := rig.Fetch(t, http.MethodGet, site+"/discovery/new", "")
	require.Equal(t, served, status)
	before, err := p.etcd.Client().Get(t.Context(), "a")
	require.NoError(t, err)

	for _, page := range [][]string{
		{"Origin", other},
		{"Origin", "null"},
		{"Origin", "http://localhost:3000"},
		{"Origin", "http://127.0.0.1:1", "Sec-Fetch-Site", "same-site"},
		{"Sec-Fetch-Site", "cross-site"},
	} {
		for _, call := range [][3]string{
			{http.MethodPost, site + "/v3/kv/deleterange", deleteAll},
			{http.MethodPost, site + "/v3beta/kv/deleterange", deleteAll},
			{http.MethodGet, site + "/discovery/new", ""},
			{http.MethodPost, site + "/discovery/new", ""},
			{http.MethodPut, token + "/1", "value=a=http://127.0.0.1:1"},
		} {
			status, body := rig.Fetch(t, call[0], call[1], call[2], append(page, "Content-Type", "text/plain")...)
			require.Equal(t, refused, status, "%v from %v", call, page)
			require.Contains(t, body, "Access-Control-Allow-Origin")
		}
	}
	after, err := p.etcd.Client().Get(t.Context(), "a", clientv3.WithCountOnly())
	require.NoError(t, err)
	require.Equal(t, before.Header.Revision, after.Header.Revision)

	for allowed, cases := range map[string][]struct {
		headers []string
		want    int
	}{
		other: {
			{nil, served},
			{[]string{"Origin", site, "Sec-Fetch-Site", "same-origin"}, served},
			{[]string{"Origin", other, "Sec-Fetch-Site", "cross-site", "Cookie", "session=1"}, served},
			{[]string{"Origin", "http://third.test"}, refused},
		},
		"*": {
			{[]string{"Origin", other}, served},
			{[]string{"Origin", other, "Cookie", "session=1"}, refused},
			{[]string{"Origin", other, "Authorization", "Basic YTpi"}, refused},
		},
	} {
		p.proxy.Change(func(o *rig.ProxyOptions) { o.Site = "header Access-Control-Allow-Origin " + allowed })
		for _, c := range cases {
			status, _ := rig.Fetch(t, http.MethodPost, site+"/v3/kv/range", `{"key":"YQ=="}`, c.headers...)
			require.Equal(t, c.want, status, "%v with %s allowed", c.headers, allowed)
		}
	}
}

func TestABrowserIsRefusedUnderANameThatTheConfigDoesNotHave(t *testing.T) {
	p := newPair(t, 1)
	site, port := "http://"+p.proxy.Addr, ":"+rig.Port(p.proxy.Addr)
	p.proxy.Change(func(o *rig.ProxyOptions) {
		o.Site = withEveryHandler + "@relayed host relayed.test\nheader @relayed Via relay\nheader Access-Control-Allow-Origin http://allowed.test" + port
		o.Sites = "http://named.test" + port + " {\nbind 127.0.0.1\netcd_proxy\n" + withEveryHandler + "}"
	})
	// refusals says which of the gateway, the HTTP watch, discovery and the WebSocket refuse a client.
	refusals := func(host string, client ...string) (refused [4]bool) {
		headers := append([]string{"Host", host + port}, client...)
		gateway, _ := rig.Fetch(t, http.MethodPost, site+"/v3/kv/range", `{"key":"YQ=="}`, headers...)
		watch, _ := rig.Fetch(t, http.MethodGet, site+"/live", "", headers...)
		discovery, _ := rig.Fetch(t, http.MethodGet, site+"/discovery/health", "", headers...)
		socket, _ := tryDial(t, p.proxy.Addr, "/v3/watch", rig.Header(headers...))
		for i, status := range []int{gateway, watch, discovery, socket} {
			require.Contains(t, []int{http.StatusOK, http.StatusSwitchingProtocols, http.StatusForbidden}, status)
			refused[i] = status == http.StatusForbidden
		}
		return refused
	}
	all := [4]bool{true, true, true, true}

	for _, browser := range [][]string{
		{"User-Agent", chrome},
		{"User-Agent", "curl/8.0, says the page", "Accept-Language", "*"},
		{"Origin", "http://rebound.test" + port},
	} {
		require.Equal(t, all, refusals("rebound.test", browser...), browser)
	}
	require.Equal(t, all, refusals("localhost.rebound.test", "User-Agent", chrome))
	status, _ := rig.Fetch(t, http.MethodPost, site+"/etcdserverpb.KV/DeleteRange", "",
		"Host", "rebound.test"+port, "User-Agent", chrome, "Content-Type", "application/grpc")
	require.Equal(t, http.StatusForbidden, status)

	for _, host := range []string{"127.0.0.1", "[::1]", "192.0.2.1", "localhost", "app.localhost", "named.test", "relayed.test", "allowed.test"} {
		require.Zero(t, refusals(host, "User-Agent", chrome, "Accept-Language", "en"), host)
	}
	for _, program := range [][]string{nil, {"User-Agent", "node", "Accept-Language", "*", "Sec-Fetch-Mode", "cors"}} {
		require.Zero(t, refusals("this-machine.test", program...), program)
	}
}
