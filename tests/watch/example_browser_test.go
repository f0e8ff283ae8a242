package watch_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAPageCannotDeleteTheExamplesKeys(t *testing.T) {
	t.Parallel()
	_, addr := startExample(t)
	awaitReady(t, addr)
	ctl := etcdctl{t, addr}
	ctl.run("put", "key", "value")
	deleteAll := func(host, origin string) int {
		req, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodPost, "http://"+addr+"/v3/kv/deleterange", strings.NewReader(`{"key":"AA==","range_end":"AA=="}`))
		require.NoError(t, err)
		req.Host, req.Close = host, true
		req.Header.Set("Content-Type", "text/plain")
		if origin != "" {
			req.Header.Set("Origin", origin)
		}
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		return resp.StatusCode
	}

	rebound := "other.example:" + rig.Port(addr)
	for origin, host := range map[string]string{"https://other.example": addr, "null": addr, "http://127.0.0.1:1": addr, "http://" + rebound: rebound} {
		require.Equal(t, http.StatusForbidden, deleteAll(host, origin), origin)
	}
	require.Equal(t, "key\nvalue\n", ctl.run("get", "key"))
	require.Equal(t, http.StatusOK, deleteAll(addr, ""))
	require.Empty(t, ctl.run("get", "key"))
}
