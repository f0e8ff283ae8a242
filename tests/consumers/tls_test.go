package consumers

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestABackendThatAsksForTLSGetsNoRequestInClear(t *testing.T) {
	s := newStore(t)
	var inClear atomic.Int64
	// These two would answer a request that has no TLS.
	listener := serveHTTP(t, func(http.ResponseWriter, *http.Request) { inClear.Add(1) })
	rig.Put(t, s.client, "/services/web/url", "https://"+listener)
	rig.Put(t, s.client, "/services/web/kratos", `{"endpoints":["grpcs://`+listener+`"]}`)
	rig.Put(t, s.client, "/services/web/plain", "http://"+backend(t, "plain"))
	w := s.serve(routeTo("/services/web/"))
	require.Equal(t, []string{"plain"}, w.answers())
	require.Equal(t, 1, strings.Count(w.Log(), "/services/web/url"))
	require.Contains(t, w.Log(), "skipping a backend that asks for TLS")

	secure := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "secure") }))
	t.Cleanup(secure.Close)
	w.reload(routeTo("/services/web/", "transport http {\ntls_insecure_skip_verify\ntls_except_ports "+rig.Port(listener)+"\n}"))
	rig.Put(t, s.client, "/services/web/plain", secure.URL)
	w.awaitBackends("secure")
	require.Zero(t, inClear.Load())
}
