package standby

import (
	"context"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAnEmbeddedMemberCompactsAndKeepsToItsQuota(t *testing.T) {
	t.Parallel()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "embedded {\nauto_compaction 1s\nquota 1MiB\n}"})
	client := rig.Client(t, proxy.Addr)
	awaitCompaction(t, client)
	_, err := client.Put(t.Context(), "large", strings.Repeat("x", 1<<20))
	require.ErrorIs(t, err, rpctypes.ErrNoSpace)
}

func TestALearnerCatchesUpFromASnapshotAndHasTheDefaultQuota(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, "--snapshot-count=10", "--snapshot-catchup-entries=5")
	for client, i := etcd.Client(), 0; i < 50; i++ {
		putEventually(t, client, "key", "value")
	}
	n := startNode(t, "heir", endpoints(etcd))
	n.WaitReady()
	n.promote("")
	require.Positive(t, etcd.Metric("etcd_network_snapshot_send_success"))
	direct := rig.Client(t, n.clientAddr)
	require.Equal(t, "value", get(t, direct, "key"))
	status := retry(t, "the status", func(ctx context.Context) (*clientv3.StatusResponse, error) { return direct.Status(ctx, n.clientAddr) })
	require.EqualValues(t, 8<<30, status.DbSizeQuota)
}

// spoil overwrites a member's log, and returns a check that it is left so.
func spoil(t *testing.T, dataDir string) (requireKept func()) {
	t.Helper()
	logs, err := filepath.Glob(filepath.Join(dataDir, "member", "wal", "*.wal"))
	require.NoError(t, err)
	require.Len(t, logs, 1)
	junk := []byte("\x08\x00\x00\x00\x00\x00\x00\x00no record at all")
	require.NoError(t, os.WriteFile(logs[0], junk, 0o600))
	return func() {
		t.Helper()
		kept, err := os.ReadFile(logs[0])
		require.NoError(t, err)
		require.Equal(t, junk, kept)
	}
}

func TestCorruptEmbeddedDataLeavesOtherSitesUp(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	options := rig.ProxyOptions{Cluster: "embedded {\ndata_dir " + dir + "\n}", Site: "respond /other up"}
	proxy := rig.StartProxy(t, options)
	require.NoError(t, proxy.Stop())
	requireKept := spoil(t, dir)

	proxy.Restart()
	code, body := proxy.GetSite("/other")
	require.Equal(t, http.StatusOK, code)
	require.Equal(t, "up", body)
	require.False(t, proxy.Ready())
	require.Contains(t, proxy.Log(), "the embedded member did not start")
	require.NoError(t, proxy.Reconfigure(options))
	require.NoError(t, proxy.Stop())
	requireKept()
}

func TestAVoterWithCorruptDataServesAsAProxy(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 2, rig.EtcdOptions{})
	n := startNode(t, "heir", endpoints(etcd.Members...))
	n.WaitReady()
	n.promote("")
	n.Kill()
	requireKept := spoil(t, n.dataDir)

	n.Restart()
	n.awaitLog("starting the member")
	n.awaitRole("proxy")
	requireAllServe(t, n)
	n.refuses("", "not running")
	requireKept()

	t.Log("once its member is removed, it can join afresh")
	seats := members(t, n.client)
	retry(t, "the removal", func(ctx context.Context) (*clientv3.MemberRemoveResponse, error) {
		return n.client.MemberRemove(ctx, seats["heir"])
	})
	n.awaitSetAside()
	n.Restart()
	n.WaitReady()
	n.promote("")
}

func TestADirectoryThatAnEtcdHasOpenIsRefused(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	err := proxy.Reconfigure(rig.ProxyOptions{Cluster: "embedded {\ndata_dir " + etcd.DataDir + "\n}"})
	require.ErrorContains(t, err, "in use by an etcd")
}
