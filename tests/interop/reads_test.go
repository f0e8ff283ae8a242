//go:build interop

package interop

import (
	"testing"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// onEachReadsSetting gives test a new etcd and a proxy. Periodic progress is too
// rare to matter, so only an answered progress request moves a quiet watch on.
func onEachReadsSetting(t *testing.T, test func(*testing.T, *rig.Etcd, *rig.Proxy)) {
	for _, reads := range []string{"upstream", "mirror"} {
		t.Run("reads "+reads, func(t *testing.T) {
			etcd := rig.StartEtcd(t)
			test(t, etcd, rig.StartProxy(t, rig.ProxyOptions{
				Endpoints: []string{etcd.Addr},
				Handler:   "progress_interval 1h\nreads " + reads,
			}))
		})
	}
}
