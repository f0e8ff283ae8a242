package probes

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

type socket struct {
	*websocket.Conn
	t *testing.T
}

// tryDial returns the status of the upgrade, and the socket if that is 101.
func tryDial(t *testing.T, addr, path string, header http.Header) (int, socket) {
	t.Helper()
	conn, resp, err := new(websocket.Dialer).DialContext(t.Context(), "ws://"+addr+path, header)
	if !errors.Is(err, websocket.ErrBadHandshake) {
		require.NoError(t, err)
		require.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Minute)))
		t.Cleanup(func() { _ = conn.Close() })
	}
	require.NoError(t, resp.Body.Close())
	return resp.StatusCode, socket{conn, t}
}

func dial(t *testing.T, addr, path string, header http.Header) socket {
	t.Helper()
	code, s := tryDial(t, addr, path, header)
	require.Equal(t, http.StatusSwitchingProtocols, code)
	return s
}

func (s socket) next() string {
	s.t.Helper()
	kind, message, err := s.ReadMessage()
	require.NoError(s.t, err)
	require.Equal(s.t, websocket.TextMessage, kind)
	return normalized(message)
}

func (s socket) ask(request string) string {
	s.t.Helper()
	require.NoError(s.t, s.WriteMessage(websocket.TextMessage, []byte(request)))
	return s.next()
}

func (s socket) requireEnd() {
	s.t.Helper()
	for {
		if _, _, err := s.ReadMessage(); err != nil {
			require.NotContains(s.t, err.Error(), "timeout")
			return
		}
	}
}

const watchA = `{"create_request":{"key":"YQ=="}}`

func TestAWebSocketCarriesWhatEtcdsDoes(t *testing.T) {
	p := newPair(t, 1)
	lease, err := p.etcd.Client().Grant(t.Context(), 600)
	require.NoError(t, err)
	converse := func(addr string) []string {
		watch := dial(t, addr, "/v3/watch", nil)
		renewals := dial(t, addr, "/v3/lease/keepalive", nil)
		return []string{
			watch.ask(`{"create_request":{"key":"YQ==","start_revision":1}}`),
			watch.next(),
			watch.ask(`{"create_request":{"key":"Yg==","watch_id":7}}`),
			watch.ask(`{"cancel_request":{"watch_id":7}}`),
			renewals.ask(fmt.Sprintf(`{"ID":"%d"}`, lease.ID)),
			renewals.ask(`{"ID":"7"}`),
			dial(t, addr, "/v3beta/watch", nil).ask(watchA),
		}
	}
	want := converse(p.etcd.Addr)
	require.Contains(t, want[1], `"value":"MQ=="`)
	require.Equal(t, want, converse(p.proxy.Addr))

	// A guard on POST must still cover every write.
	code, _ := tryDial(t, p.proxy.Addr, "/v3/kv/put", nil)
	require.Equal(t, ask(p.etcd.Addr, "GET /v3/kv/put").Code, code)
}

func TestAWebSocketWatchOutlivesAReloadAndEndsWithItsClient(t *testing.T) {
	p := newPair(t, 1)
	watch := dial(t, p.proxy.Addr, "/v3/watch", nil)
	require.Contains(t, watch.ask(watchA), `"created":true`)
	require.NoError(t, p.proxy.Reconfigure(p.proxy.Options))
	_, err := p.etcd.Client().Put(t.Context(), "a", "2")
	require.NoError(t, err)
	require.Contains(t, watch.next(), `"value":"Mg=="`)

	require.EqualValues(t, 1, p.proxy.Metric("caddy_etcd_watches"))
	require.NoError(t, watch.Close())
	rig.Eventually(t, "the watch to end", func() bool { return p.proxy.Metric("caddy_etcd_streams") == 0 })
}

func TestAWebSocketEndsAtANewGuardAndAtAnExit(t *testing.T) {
	p := newPair(t, 1)
	watch := dial(t, p.proxy.Addr, "/v3/watch", nil)
	watch.ask(watchA)
	guarded := p.proxy.Options
	guarded.Site = "@stranger not header Pass word\nerror @stranger 403"
	require.NoError(t, p.proxy.Reconfigure(guarded))
	watch.requireEnd()
	code, _ := tryDial(t, p.proxy.Addr, "/v3/watch", nil)
	require.Equal(t, http.StatusForbidden, code)

	watch = dial(t, p.proxy.Addr, "/v3/watch", http.Header{"Pass": {"word"}})
	watch.ask(watchA)
	require.NoError(t, p.proxy.Stop())
	watch.requireEnd()
}

func TestAWebSocketMessageIsBounded(t *testing.T) {
	p := newPair(t, 1)
	p.proxy.Options.Handler = "max_request_size 4KiB"
	require.NoError(t, p.proxy.Reconfigure(p.proxy.Options))
	s := dial(t, p.proxy.Addr, "/v3/watch", nil)
	require.Contains(t, s.ask(fmt.Sprintf(`{"create_request":{"key":"%s"}}`, strings.Repeat("YWFh", 16<<10))), "larger than max")
	s.requireEnd()
}

func TestAnotherSitesPageGetsAWebSocketOnlyIfTheOperatorAllowsIt(t *testing.T) {
	p := newPair(t, 1)
	const other, served, refused = "http://other.test", http.StatusSwitchingProtocols, http.StatusForbidden
	for _, c := range []struct {
		allowed string
		header  http.Header
		want    int
	}{
		{"", http.Header{"Origin": {other}}, refused},
		{"", http.Header{"Origin": {"null"}}, refused},
		{"", http.Header{"Origin": {"http://localhost/"}}, served},
		{"", http.Header{"Origin": {"http://localhost:3000"}, "User-Agent": {chrome}}, refused},
		{"", http.Header{"Origin": {"http://localhost/"}, "Cookie": {"session=1"}}, refused},
		{"", http.Header{"Origin": {"http://" + p.proxy.Addr}, "Cookie": {"session=1"}}, served},
		{"*", http.Header{"Origin": {other}}, served},
		{"*", http.Header{"Origin": {other}, "Authorization": {"Basic YTpi"}}, refused},
		{other, http.Header{"Origin": {other}, "Cookie": {"session=1"}}, served},
		{other, http.Header{"Origin": {"http://third.test"}}, refused},
	} {
		if c.allowed != "" {
			p.proxy.Options.Site = "header Access-Control-Allow-Origin " + c.allowed
			require.NoError(t, p.proxy.Reconfigure(p.proxy.Options))
		}
		code, _ := tryDial(t, p.proxy.Addr, "/v3/watch", c.header)
		require.Equal(t, c.want, code, "%+v", c)
	}
}

func TestAWebSocketTakesItsTokenWhereEtcdsDoes(t *testing.T) {
	p := newPair(t, 1)
	rig.EnableAuth(t, p.etcd.Client(), "secret")
	p.proxy.Options.Cluster, p.proxy.Options.Site = "username root\npassword secret", "log"
	require.NoError(t, p.proxy.Reconfigure(p.proxy.Options))
	p.proxy.WaitReady()
	login, err := clientv3.NewAuth(p.etcd.Client()).Authenticate(t.Context(), "root", "secret")
	require.NoError(t, err)

	watch := func(addr string, header http.Header) string {
		s := dial(t, addr, "/v3/watch", header)
		defer s.Close()
		return s.ask(watchA)
	}
	headers := []http.Header{
		{"Cookie": {"token=" + login.Token}},
		{"Sec-Websocket-Protocol": {"Bearer, " + login.Token}},
		{"Sec-Websocket-Protocol": {"Bearer, wrong"}},
		nil,
	}
	for _, header := range headers {
		require.Equal(t, watch(p.etcd.Addr, header), watch(p.proxy.Addr, header), header)
	}
	// etcd drops this header of a WebSocket.
	require.NotContains(t, watch(p.proxy.Addr, http.Header{"Authorization": {login.Token}}), "canceled")
	rig.Eventually(t, "the calls to be logged", func() bool { return strings.Count(p.proxy.Log(), `"uri":"/v3/watch"`) > len(headers) })
	require.NotContains(t, p.proxy.Log(), login.Token)
}
