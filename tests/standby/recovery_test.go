package standby

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// These two are the procedures in docs/clusters.md.
func TestRecoveryFromLostQuorum(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 5, setup{})
	survivor, lost := f.voters[0], f.voters[1:]
	direct := rig.Client(t, survivor.clientAddr)
	putEventually(t, direct, "kept", "through the loss")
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

func TestRecoveryFromASnapshot(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{})
	first, others := f.voters[0], f.voters[1:]
	run := func(program string, args ...string) {
		t.Helper()
		out, err := exec.CommandContext(t.Context(), rig.Binary(t, program), args...).CombinedOutput()
		require.NoError(t, err, string(out))
	}
	putEventually(t, rig.Client(t, first.clientAddr), "kept", "in the snapshot")
	backup := filepath.Join(t.TempDir(), "backup.db")
	run("etcdctl", "--endpoints", first.clientAddr, "snapshot", "save", backup)
	for _, n := range f.nodes {
		n.Kill()
		require.NoError(t, os.Rename(filepath.Join(n.dataDir, "member"), n.dataDir+".member"))
	}
	require.NoError(t, os.Rename(first.dataDir, first.dataDir+".old"))

	peerURL := "http://" + first.peerAddr
	run("etcdutl", "snapshot", "restore", backup, "--data-dir", first.dataDir, "--name", first.name,
		"--initial-cluster", first.name+"="+peerURL, "--initial-advertise-peer-urls", peerURL,
		"--bump-revision", "1000000000", "--mark-compacted")
	first.Restart()
	first.awaitRole("voter")
	for _, n := range others {
		n.Restart()
		n.awaitRole("proxy")
		n.promote("")
	}
	awaitVoters(t, first.client, names(f.nodes...)...)
	for _, n := range f.nodes {
		require.Equal(t, "in the snapshot", get(t, n.client, "kept"))
	}
}
