package discovery

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAClusterFormsUnderAReleasedToken(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Binary: rig.Binary(t, "released"), GoServer: true})
	token := d.Mint(2)
	join := func(name string) *rig.Joiner {
		return rig.StartJoiner(t, rig.Binary(t, "etcd"), name, "--discovery-token="+token, "--discovery-endpoints="+d.URL)
	}
	first := join("first")
	d.WaitRegistered(token, 1)
	const sameName = "first=http://127.0.0.1:1"
	v2(t, http.StatusConflict, http.MethodPut, d.URL+"/"+token+"/1", form(sameName))

	d.Upgrade()
	d.WaitReady()
	shown := page(t, d.URL+"/"+token)
	for _, text := range []string{"1 of 2", first.PeerAddr, sameName} {
		require.Contains(t, shown, text)
	}
	join("second").WaitReady()
	first.WaitReady()
}
