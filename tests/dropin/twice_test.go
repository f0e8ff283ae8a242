package dropin

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestASecondProxyOnTheSameAddressFails(t *testing.T) {
	endpoints := "--endpoints=" + newCluster(t, 1).Members[0].Addr
	addr, metrics, site := rig.Addr(t), rig.Addr(t), rig.Addr(t)
	flags := []string{endpoints, "--listen-addr=" + addr, "--metrics-addr=http://" + metrics}

	// Neither listens yet when the other starts.
	winner, loser := startGRPCProxy(t, flags...), startGRPCProxy(t, flags...)
	rig.Eventually(t, "one of two to exit", func() bool { return !winner.Running() || !loser.Running() })
	if loser.Running() {
		winner, loser = loser, winner
	}
	require.Contains(t, loser.Log(), "address already in use")
	awaitPage(t, "http://"+addr+"/readyz", nil, http.StatusOK, "ok")

	rig.StartCaddy(t, rig.Config{Sites: "http://" + site + " {\nrespond other\n}"})
	for taken, flags := range map[string][]string{
		"--listen-addr " + addr:     {"--listen-addr=" + addr},
		"--metrics-addr " + metrics: {"--listen-addr=" + rig.Addr(t), "--metrics-addr=http://" + metrics},
		"--listen-addr " + site:     {"--listen-addr=" + site},
	} {
		out, err := try(t, "caddy", append([]string{"etcd", "grpc-proxy", "start", endpoints}, flags...)...)
		require.Error(t, err)
		require.Contains(t, out, taken+": address already in use")
	}

	// A proxy that was killed leaves nothing in the way.
	winner.Restart()
	awaitPage(t, "http://"+addr+"/readyz", nil, http.StatusOK, "ok")
}
