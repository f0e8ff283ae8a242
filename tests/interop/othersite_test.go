//go:build interop

package interop

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// tryEverything gives what a page gets from a delete of every key, the HTTP watch and a WebSocket.
const tryEverything = `(async site => {
	const status = reply => reply.then(r => r.status, () => "hidden");
	const socket = new WebSocket(site.replace("http", "ws") + "/v3/watch");
	const opened = new Promise(done => { socket.onopen = () => done("open"); socket.onerror = () => done("refused"); });
	return [
		await status(fetch(site + "/v3/kv/deleterange", {method: "POST", body: '{"key":"AA==","range_end":"AA=="}'})),
		await status(fetch(site + "/live", {referrerPolicy: "no-referrer", headers: {"Accept-Language": ""}})),
		await opened,
	].join(" ");
})(%q)`

func TestChromiumCannotBeUsedByAnotherSitesPage(t *testing.T) {
	other := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "a page") }))
	t.Cleanup(other.Close)
	otherPort := ":" + rig.Port(other.URL)
	etcd := rig.StartEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr},
		Site:      "etcd_watch /live /config/\nrespond /page page\nheader Access-Control-Allow-Origin http://allowed.test" + otherPort,
	})
	client, port := etcd.Client(), ":"+rig.Port(proxy.Addr)
	own, rebound := "http://"+proxy.Addr, "http://rebound.test"+port

	// The browser resolves every name under .test to 127.0.0.1.
	page := openPage(t, other.URL+"/start")
	for _, c := range []struct {
		page, site, want string
		keysLeft         int64
	}{
		{"http://other.test" + otherPort, own, "hidden hidden refused", 1},
		{other.URL, own, "hidden hidden refused", 1},
		{rebound + "/page", rebound, "403 403 refused", 1},
		{"http://allowed.test" + otherPort, own, "200 200 open", 0},
		{own + "/page", own, "200 200 open", 0},
	} {
		rig.Put(t, client, "/config/a", "1")
		page.load(t, c.page)
		require.Equal(t, c.want, page.eval(t, fmt.Sprintf(tryEverything, c.site)), c.page)
		left, err := client.Get(t.Context(), "/config/a")
		require.NoError(t, err)
		require.Equal(t, c.keysLeft, left.Count, c.page)
	}
}
