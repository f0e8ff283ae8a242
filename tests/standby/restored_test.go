package standby

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestARestoredEmbeddedMemberCanBeJoinedBeforeAnyPut(t *testing.T) {
	t.Parallel()
	run := func(program string, args ...string) {
		t.Helper()
		out, err := exec.CommandContext(t.Context(), rig.Binary(t, program), args...).CombinedOutput()
		require.NoError(t, err, string(out))
	}
	old := rig.StartEtcd(t)
	putEventually(t, old.Client(), "kept", "in the snapshot")
	backup, dataDir := filepath.Join(t.TempDir(), "backup.db"), filepath.Join(t.TempDir(), "data")
	run("etcdctl", "--endpoints", old.Addr, "snapshot", "save", backup)
	old.Kill()

	restored, peerURL := &rig.Etcd{Addr: rig.Addr(t)}, "http://"+rig.Addr(t)
	run("etcdutl", "snapshot", "restore", backup, "--data-dir", dataDir, "--name", "default", "--initial-cluster", "default="+peerURL,
		"--initial-advertise-peer-urls", peerURL, "--bump-revision", "1000000000", "--mark-compacted")
	rig.StartProxy(t, rig.ProxyOptions{
		Cluster: fmt.Sprintf("embedded {\ndata_dir %s\nclient_url http://%s\npeer_url %s\n}", dataDir, restored.Addr, peerURL),
	})
	n := startNode(t, "heir", endpoints(restored))
	n.WaitReady()
	n.promote("")
	require.Equal(t, "in the snapshot", get(t, rig.Client(t, n.clientAddr), "kept"))
}
