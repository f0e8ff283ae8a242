package standby

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// This is the procedure in docs/clusters.md.
func TestRecoveryFromLostQuorum(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 5, setup{})
	survivor, lost := f.voters[0], f.voters[1:]
	direct := rig.Client(t, survivor.clientAddr)
	put(t, direct, "kept", "through the loss")
	f.service.Kill()
	for _, n := range lost {
		n.Kill()
	}
	eventually(t, "the loss to show", func() bool { return !f.proxies[0].Ready() })

	require.NoError(t, survivor.Stop())
	clientURL, peerURL := "http://"+rig.Addr(t), "http://"+rig.Addr(t)
	alone := rig.Start(t, "etcd", nil, rig.Binary(t, "etcd"), "--force-new-cluster", "--name", survivor.name, "--data-dir", survivor.dataDir,
		"--listen-client-urls", clientURL, "--advertise-client-urls", clientURL, "--listen-peer-urls", peerURL)
	require.Len(t, members(t, rig.Client(t, clientURL)), 1)
	// etcd exits by its signal, which is reported as an error.
	_ = alone.Stop()
	survivor.Restart()
	survivor.awaitRole("voter")

	for _, n := range f.proxies {
		n.WaitReady()
		out, err := n.command("promote")
		require.NoError(t, err, out)
	}
	voters := names(survivor, f.proxies[0], f.proxies[1])
	awaitVoters(t, survivor.client, voters...)
	for _, n := range lost {
		n.Restart()
		n.awaitSetAside()
	}
	requireAllServe(t, f.nodes...)
	for _, n := range f.nodes {
		require.Equal(t, "through the loss", get(t, n.client, "kept"))
	}
	awaitVoters(t, survivor.client, voters...)
}
