//go:build interop

package interop

import (
	"testing"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// onEachReadsSetting gives test a new etcd and a proxy. Periodic progress is too
// rare to matter, so only an answered progress request moves a quiet watch on.
func onEachReadsSetting(t *testing.T, test func(*testing.T, *rig.Etcd, *rig.Proxy)) {
	onEach(t, map[string]setting{"reads upstream": {"upstream", ""}, "reads mirror": {"mirror", ""}}, test)
}

// onEachKubernetesSetting is onEachReadsSetting, and also a mirror of Kubernetes' keys alone.
func onEachKubernetesSetting(t *testing.T, test func(*testing.T, *rig.Etcd, *rig.Proxy)) {
	onEachReadsSetting(t, test)
	onEach(t, map[string]setting{"one prefix": {"mirror", "mirror_prefix /registry/"}}, test)
}

type setting struct{ reads, cluster string }

func onEach(t *testing.T, settings map[string]setting, test func(*testing.T, *rig.Etcd, *rig.Proxy)) {
	for name, c := range settings {
		t.Run(name, func(t *testing.T) {
			etcd := rig.StartEtcd(t)
			test(t, etcd, rig.StartProxy(t, rig.ProxyOptions{
				Endpoints: []string{etcd.Addr},
				Cluster:   c.cluster,
				Handler:   "progress_interval 1h\nreads " + c.reads,
			}))
		})
	}
}
