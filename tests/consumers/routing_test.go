package consumers

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/naming/endpoints"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// backend starts a server that answers with its name, and returns its host:port.
func backend(t *testing.T, name string) string {
	return serveHTTP(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, name) })
}

func serveHTTP(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

func routeTo(prefix string, options ...string) string {
	return fmt.Sprintf("reverse_proxy {\ndynamic etcd_registry %s\nlb_policy round_robin\n%s\n}", prefix, strings.Join(options, "\n"))
}

// answer is the name of the backend that answered, or else the status.
func (w *website) answer(target string, headers ...string) string {
	w.t.Helper()
	status, body := w.get(target, headers...)
	if status != http.StatusOK {
		return fmt.Sprint(status)
	}
	return body
}

// answers returns the different answers to a few rounds of requests, sorted.
func (w *website) answers() []string {
	w.t.Helper()
	seen := map[string]bool{}
	for range 8 {
		seen[w.answer("/")] = true
	}
	return slices.Sorted(maps.Keys(seen))
}

func (w *website) awaitBackends(names ...string) {
	w.t.Helper()
	rig.Eventually(w.t, fmt.Sprint("answers from ", names), func() bool { return slices.Equal(w.answers(), names) })
}

func TestABackendGetsTrafficForAsLongAsItsLease(t *testing.T) {
	s := newStore(t)
	w := s.serve(routeTo("/services/web/"))
	require.Equal(t, "503", w.answer("/"))
	register := func(name string, ttl int64) clientv3.LeaseID {
		lease, err := w.client.Grant(t.Context(), ttl)
		require.NoError(t, err)
		rig.Put(t, s.client, "/services/web/"+name, backend(t, name), clientv3.WithLease(lease.ID))
		return lease.ID
	}
	revoked := register("a", 600)
	w.awaitBackends("a")

	holder := s.Client()
	_, err := holder.KeepAlive(t.Context(), register("b", 3))
	require.NoError(t, err)
	w.awaitBackends("a", "b")
	require.NoError(t, holder.Close())
	w.awaitBackends("a")

	_, err = w.client.Revoke(t.Context(), revoked)
	require.NoError(t, err)
	w.awaitBackends("503")
	require.EqualValues(t, 1, s.Metric("etcd_debugging_mvcc_watcher_total"))
}

func TestEachFormOfValueRoutesInKeyOrderAndABadOneIsLoggedOnce(t *testing.T) {
	s := newStore(t)
	rig.Put(t, s.client, "/services/web/c", backend(t, "c"))
	rig.Put(t, s.client, "/services/web/bad", "ftp://user:hunter2@127.0.0.1")
	rig.Put(t, s.client, "/services/web2/x", backend(t, "another service"))
	rig.Put(t, s.client, "/services/web", backend(t, "not under the prefix"))
	w := s.serve(routeTo("/services/web"))
	rig.Put(t, s.client, "/services/web/bad", "ftp://user:hunter2@127.0.0.1")
	rig.Put(t, s.client, "/services/web/a", "http://"+backend(t, "a")+"/")
	manager, err := endpoints.NewManager(w.client, "/services/web")
	require.NoError(t, err)
	require.NoError(t, manager.AddEndpoint(t.Context(), "/services/web/b", endpoints.Endpoint{Addr: backend(t, "b")}))
	w.awaitBackends("a", "b", "c")

	w.reload(routeTo("/services/web"))
	var order string
	for range 6 {
		order += w.answer("/")
	}
	require.Contains(t, "abcabcab", order)
	require.Equal(t, 1, strings.Count(w.Log(), "/services/web/bad"))
	require.NotContains(t, w.Log(), "hunter2")

	w.reload(routeTo("/services/web2"))
	require.Equal(t, []string{"another service"}, w.answers())
	w.awaitStreams(1)
	w.reload("respond none")
	w.awaitStreams(0)
}

func TestAFailingBackendLeavesTheRotation(t *testing.T) {
	s := newStore(t)
	var failures atomic.Int64
	rig.Put(t, s.client, "/services/web/closed", rig.Addr(t))
	rig.Put(t, s.client, "/services/web/good", backend(t, "good"))
	rig.Put(t, s.client, "/services/web/sick", serveHTTP(t, func(w http.ResponseWriter, _ *http.Request) {
		failures.Add(1)
		w.WriteHeader(http.StatusInternalServerError)
	}))
	w := s.serve(routeTo("/services/web/", "fail_duration 10m", "unhealthy_status 5xx"))
	require.Equal(t, []string{"500", "502", "good"}, w.answers())
	require.Equal(t, []string{"good"}, w.answers())

	// A change of the set does not make Caddy forget.
	rig.Put(t, s.client, "/services/web/new", backend(t, "new"))
	w.awaitBackends("good", "new")
	require.EqualValues(t, 1, failures.Load())
}

func TestTheLastKnownBackendsServeWhileEtcdIsDown(t *testing.T) {
	s := newStore(t)
	rig.Put(t, s.client, "/services/web/a", backend(t, "a"))
	w := s.serve(routeTo("/services/web/"))
	w.awaitBackends("a")
	s.Kill()
	rig.Eventually(t, "the proxy to miss etcd", func() bool { return !w.Ready() })
	require.Equal(t, []string{"a"}, w.answers())
	w.reload(routeTo("/services/web/"))
	require.Equal(t, []string{"a"}, w.answers())
	w.reload(routeTo("/services/"))
	require.Equal(t, []string{"a"}, w.answers(), "a new prefix is read from the mirror")

	s.Start()
	s.WaitReady()
	s.client = s.Client()
	rig.Put(t, s.client, "/services/web/b", backend(t, "b"))
	w.awaitBackends("a", "b")
}

func TestStaticBackendsServeUntilTheMirrorIsReady(t *testing.T) {
	s := newStore(t)
	rig.Put(t, s.client, "/services/web/a", backend(t, "a"))
	link := rig.NewLink(t, s.Addr)
	link.Cut()
	w := startWebsite(t, rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: "member_sync off", NoWait: true},
		routeTo("/services/web/", "to "+backend(t, "static")))
	require.Equal(t, "static", w.answer("/"))
	link.Heal()
	w.awaitBackends("a")
}

func TestAPlaceholderPicksAServiceAndCannotLeaveThePrefix(t *testing.T) {
	s := newStore(t)
	for _, key := range []string{"/services/web/1", "/services/api/1", "/services/team/db/1", "/private/1"} {
		rig.Put(t, s.client, key, backend(t, key))
	}
	w := startWebsite(t, rig.ProxyOptions{Endpoints: []string{s.Addr}, Env: []string{"ROOT=/services", "NAME=web"}},
		"handle /query {\n"+routeTo("{env.ROOT}/{query.service}")+"\n}\nhandle {\n"+routeTo("/services/{labels.2}/")+"\n}")
	require.Equal(t, "/services/web/1", w.answer("/", "Host", "web.example.test"))
	require.Equal(t, "/services/api/1", w.answer("/", "Host", "API.example.test:80"))
	require.Equal(t, "503", w.answer("/", "Host", "example.test"))
	require.Equal(t, "/services/web/1", w.answer("/query?service=web"))
	for _, name := range []string{"", "we", "/", "..", "../private", "team/db", "web/", "\x00", "*", "{env.NAME}"} {
		require.Equal(t, "503", w.answer("/query?service="+url.QueryEscape(name)), name)
	}
	for i := range 100 {
		require.Equal(t, "503", w.answer(fmt.Sprint("/query?service=unknown", i)))
	}
	w.awaitStreams(1)
}

func TestWhatFrameworksRegisterIsRouted(t *testing.T) {
	s := newStore(t)
	w := s.serve(routeTo("/services/shop/"))
	formats := map[string]string{
		"Kratos":   `{"id":"a","name":"shop","endpoints":["http://HOST:PORT"]}`,
		"go-micro": `{"name":"shop","nodes":[{"id":"shop-a","address":"HOST:PORT"}]}`,
		"Kitex":    `{"network":"tcp","address":"HOST:PORT","weight":10}`,
		"SkyDNS":   `{"host":"HOST","port":PORT,"ttl":30}`,
	}
	for name, format := range formats {
		host, port, _ := strings.Cut(backend(t, name), ":")
		rig.Put(t, s.client, "/services/shop/"+name, strings.NewReplacer("HOST", host, "PORT", port).Replace(format))
	}
	w.awaitBackends(slices.Sorted(maps.Keys(formats))...)
}
