//go:build interop

package interop

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func joinOverV2(t *testing.T, link, name string) *rig.Joiner {
	t.Helper()
	return rig.StartJoiner(t, program(t, "etcd-3.4"), name, "--discovery="+link)
}

func requireFormed(t *testing.T, members ...*rig.Joiner) {
	t.Helper()
	var peers []string
	for _, m := range members {
		m.WaitReady()
		peers = append(peers, "http://"+m.PeerAddr)
	}
	for _, m := range members {
		list, err := rig.Client(t, m.Addr).MemberList(t.Context())
		require.NoError(t, err)
		var listed []string
		for _, entry := range list.Members {
			listed = append(listed, entry.PeerURLs...)
		}
		require.ElementsMatch(t, peers, listed)
	}
}

func TestDiscoveryFormsEtcd34OverV2(t *testing.T) {
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Site: "handle_path /discovery/* {\netcd_discovery\n}"})
	_, link := d.Request(http.MethodGet, "/discovery/new?size=3", "")
	token := strings.TrimPrefix(link, d.URL+"/discovery/")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "discover " + link, NoWait: true})
	a := joinOverV2(t, link, "a")
	d.WaitRegistered(token, 1)
	joinOverV2(t, link, "a").WaitLogged("duplicate member")
	requireFormed(t, a, joinOverV2(t, link, "b"), joinOverV2(t, link, "c"))
	proxy.WaitReady()

	joinOverV2(t, link, "late").WaitLogged("discovery cluster full")
	joinOverV2(t, d.URL+"/"+strings.Repeat("0", 32), "lost").WaitLogged("the token is unknown")
}

func TestDiscoveryOverV2OutlivesRestarts(t *testing.T) {
	store := rig.StartEtcd(t)
	options := rig.DiscoveryOptions{Cluster: "endpoints " + store.Addr}
	d := rig.StartDiscovery(t, options)
	token := d.Mint(3)
	link := d.URL + "/" + token
	// A v2 member exits if the service goes away while it is registering.
	waits := func(n int) {
		rig.Eventually(t, "the members to wait", func() bool { return d.Metric("caddy_etcd_watches") == float64(n) })
	}
	a := joinOverV2(t, link, "a")
	waits(1)
	a.Kill()
	waits(0)
	a.Restart()
	b := joinOverV2(t, link, "b")
	d.WaitRegistered(token, 2)
	waits(2)

	require.NoError(t, d.Reconfigure(options))
	require.NoError(t, d.Stop())
	d.Restart()
	waits(2)
	d.Kill()
	client := store.Client()
	var rev int64
	for range 3 {
		resp, err := client.Put(t.Context(), "unrelated", "")
		require.NoError(t, err)
		rev = resp.Header.Revision
	}
	_, err := client.Compact(t.Context(), rev)
	require.NoError(t, err)
	d.Restart()
	d.WaitReady()
	requireFormed(t, a, b, joinOverV2(t, link, "c"))
}

// CADDY_ETCD_TEST_SCREENSHOT names a PNG file to save the page in.
func TestDiscoveryPageIsLive(t *testing.T) {
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	token := d.Mint(5)
	tab := openPage(t, d.URL+"/"+token)
	tab.eval(t, "window.sameDocument = true")
	shows := func(selector string, want ...string) {
		t.Helper()
		js := fmt.Sprintf(`[...document.querySelectorAll(%q)].map(e => e.textContent + "\n").join("")`, selector)
		rig.Eventually(t, fmt.Sprintf("%s to be %q", selector, want), func() bool {
			return slices.Equal(want, strings.FieldsFunc(tab.eval(t, js), func(r rune) bool { return r == '\n' }))
		})
	}
	request := func(want int, method, id, value string) {
		t.Helper()
		status, body := d.Request(method, "/"+token+"/"+id, url.Values{"value": {value}}.Encode())
		require.Equal(t, want, status, body)
	}
	const names, markup = ".member td:first-child", "<script>window.ran++</script><b>bold</b>"
	const refusedMarkup = "<img src=x onerror=window.ran++>"
	tab.eval(t, "window.ran = 0")
	shows("h1", "0 of 5 registered")

	request(http.StatusCreated, http.MethodPut, "8e9e05c52164694d", "node1=http://127.0.0.1:12380")
	shows(names, "node1")
	request(http.StatusCreated, http.MethodPut, "91bc3c398fb3c146", "node2=http://127.0.0.1:22380")
	request(http.StatusCreated, http.MethodPut, "fd422379fda50e48", markup+"=http://127.0.0.1:32380")
	shows(names, "node1", "node2", markup)
	request(http.StatusConflict, http.MethodPut, "4", "node2=http://127.0.0.1:42380")
	shows(".cause", `duplicate member: the name "node2" belongs to member 91bc3c398fb3c146`)
	if file := os.Getenv("CADDY_ETCD_TEST_SCREENSHOT"); file != "" {
		tab.call(t, "Emulation.setDeviceMetricsOverride", map[string]any{"width": 1000, "height": 1080, "deviceScaleFactor": 1, "mobile": false}, new(struct{}))
		tab.screenshot(t, file)
	}
	request(http.StatusBadRequest, http.MethodPut, "5", refusedMarkup)
	shows("#refusals code", "node2=http://127.0.0.1:42380", refusedMarkup)
	require.Equal(t, "0", tab.eval(t, `window.ran + document.querySelectorAll("main b, main script, main img").length`))

	d.Kill()
	shows("#notice", "The service does not answer. Trying again…")
	d.Restart()
	d.WaitReady()
	request(http.StatusOK, http.MethodDelete, "fd422379fda50e48", "")
	shows(names, "node1", "node2")
	shows("#notice")
	for i := 3; i <= 5; i++ {
		request(http.StatusCreated, http.MethodPut, fmt.Sprint(i), fmt.Sprintf("node%d=http://127.0.0.1:%[1]d", i))
	}
	shows("h1", "All 5 registered")

	v3 := "--discovery-token " + token + " --discovery-endpoints " + d.URL
	shows(".flags code", v3, "--discovery "+d.URL+"/"+token, "discover "+token+" "+d.URL)
	require.Equal(t, v3, tab.eval(t, `document.querySelector("button").click(), getSelection().toString()`))
	require.Equal(t, "true", tab.eval(t, "window.sameDocument"))
	require.Equal(t, "[]", tab.eval(t, `performance.getEntriesByType("resource").map(e => e.name).filter(name => !name.startsWith(location.href))`))
}

func TestDiscoveryPageSaysWhenTheTokenHasExpired(t *testing.T) {
	store := rig.StartEtcd(t)
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Cluster: "endpoints " + store.Addr})
	token := d.Mint(3)
	tab := openPage(t, d.URL+"/"+token)
	meta := fmt.Sprintf("/_etcd/registry/sha256-%x/_config/meta", sha256.Sum256([]byte(token)))
	_, err := store.Client().Put(t.Context(), meta, `{"format":2,"expires":"2020-01-01T00:00:00Z"}`)
	require.NoError(t, err)
	rig.Eventually(t, "the notice", func() bool {
		return tab.eval(t, `document.getElementById("notice").textContent`) == "This token has expired."
	})
}
