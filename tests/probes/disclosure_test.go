package probes

import (
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestNoPublicPageShowsEtcdsAddressOrTheProxysUser(t *testing.T) {
	p := newPair(t, 1)
	const user = "the-proxys-user"
	requireHidden := func(secret string, routes ...string) {
		rig.Eventually(t, "the operator to be told of "+secret, func() bool { return strings.Contains(p.proxy.Reason(), secret) })
		require.Equal(t, http.StatusServiceUnavailable, ask(p.proxy.Addr, "GET /readyz").Code)
		var asking sync.WaitGroup
		for _, route := range append(routes, "GET /readyz?verbose", "GET /readyz/linearizable_read", "GET /livez?verbose", "GET /health") {
			asking.Go(func() {
				// The reply is read as it is, since ask leaves out the cause of a failed read.
				method, target, _ := strings.Cut(route, " ")
				_, body, err := rig.TryFetch(method, "http://"+p.proxy.Addr+target, `{"key":"YQ=="}`)
				assert.NoError(t, err)
				assert.NotContains(t, body, secret, route)
			})
		}
		asking.Wait()
	}

	rig.EnableAuth(t, p.etcd.Client(), "secret")
	p.proxy.Change(func(o *rig.ProxyOptions) {
		o.Cluster += "\nusername " + user + "\npassword wrong"
		o.Site = "etcd_watch /live /config/"
	})
	requireHidden(user)
	p.etcd.Kill()
	requireHidden(p.etcd.Addr, "GET /version", "GET /live", "POST /v3/kv/range", "POST /v3/maintenance/status", "POST /v3/cluster/member/list")
}
