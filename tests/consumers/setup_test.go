package consumers

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// patience bounds a request, and so every wait for an event.
const patience = time.Minute

// A store is an etcd that a test writes to directly.
type store struct {
	*rig.Etcd
	t      *testing.T
	client *clientv3.Client
}

// newStore also makes the test parallel.
func newStore(t *testing.T) *store {
	t.Helper()
	t.Parallel()
	etcd := rig.StartEtcd(t, "--heartbeat-interval=20", "--election-timeout=200")
	return &store{etcd, t, etcd.Client()}
}

func (s *store) commit(ops ...clientv3.Op) int64 {
	s.t.Helper()
	resp, err := s.client.Txn(s.t.Context()).Then(ops...).Commit()
	require.NoError(s.t, err)
	return resp.Header.Revision
}

// discardHistory compacts at rev, and waits until w's mirror has done so too.
func (w *website) discardHistory(t *testing.T, rev int64) {
	t.Helper()
	rig.Compact(t, w.client, rev)
	rig.Eventually(t, "the mirror to be compacted", func() bool {
		return w.Metric("caddy_etcd_compact_revision") == float64(rev)
	})
}

// A website is a proxy with one more site, whose directives a test chooses.
type website struct {
	*rig.Proxy
	t      *testing.T
	addr   string
	client *clientv3.Client
}

func (s *store) serve(directives string) *website {
	s.t.Helper()
	return startWebsite(s.t, rig.ProxyOptions{Endpoints: []string{s.Addr}}, directives)
}

func startWebsite(t *testing.T, options rig.ProxyOptions, directives string) *website {
	t.Helper()
	w := &website{t: t, addr: rig.Addr(t)}
	options.Sites = w.block(directives)
	w.Proxy = rig.StartProxy(t, options)
	w.client = rig.Client(t, w.Addr)
	return w
}

func (w *website) block(directives string) string {
	_, port, _ := strings.Cut(w.addr, ":")
	return fmt.Sprintf("http://:%s {\n%s\n}", port, directives)
}

func (w *website) reload(directives string) {
	w.t.Helper()
	require.NoError(w.t, w.tryReload(directives))
}

func (w *website) tryReload(directives string) error {
	options := w.Options
	options.Sites = w.block(directives)
	return w.Reconfigure(options)
}

func (w *website) awaitStreams(n float64) {
	w.t.Helper()
	rig.Eventually(w.t, fmt.Sprint(n, " requests to be watching"), func() bool {
		return w.Metric("caddy_etcd_watches") == n && w.Metric("caddy_etcd_streams") == n
	})
}

// web uses each connection once, as a reload closes idle ones.
var web = &http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}

// A reply is a response whose body is still to be read.
type reply struct {
	status   int
	header   http.Header
	body     io.ReadCloser
	unzipped bool
}

// send makes a GET. The headers are pairs of name and value.
func send(ctx context.Context, client *http.Client, url string, headers ...string) (reply, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return reply{}, err
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := client.Do(req) //nolint:bodyclose // The reply's reader closes it.
	if err != nil {
		return reply{}, err
	}
	return reply{resp.StatusCode, resp.Header, resp.Body, resp.Uncompressed}, nil
}

func (r reply) text() (string, error) {
	defer func() { _ = r.body.Close() }()
	text, err := io.ReadAll(r.body)
	return string(text), err
}

func (w *website) open(target string, headers ...string) reply {
	w.t.Helper()
	r, err := send(w.t.Context(), web, "http://"+w.addr+target, headers...)
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = r.body.Close() })
	return r
}

func (w *website) get(target string, headers ...string) (status int, body string) {
	w.t.Helper()
	r := w.open(target, headers...)
	body, err := r.text()
	require.NoError(w.t, err)
	return r.status, body
}

// getLater is get for a request that is expected to wait.
func (w *website) getLater(target string) (body <-chan string) {
	result := make(chan string, 1)
	go func() {
		var text string
		r, err := send(w.t.Context(), web, "http://"+w.addr+target)
		if err == nil {
			text, err = r.text()
		}
		if err != nil {
			text = err.Error()
		}
		result <- text
	}()
	return result
}
