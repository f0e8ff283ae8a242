package standby

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// In these tests the last release writes, and this checkout's build opens what it left.

func TestAReleasedEmbeddedMemberOpensWhole(t *testing.T) {
	t.Parallel()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "embedded", Binary: rig.Binary(t, "released"), GoServer: true})
	ctx, client := rig.Bounded(t), rig.Client(t, proxy.Addr)
	lease, err := client.Grant(ctx, 600)
	require.NoError(t, err)
	compacted := rig.Put(t, client, "config", "first")
	oldest := rig.Put(t, client, "config", "second")
	rig.Put(t, client, "config", "third")
	rig.Put(t, client, "leased", "\x00\xff", clientv3.WithLease(lease.ID))
	rig.Compact(t, client, oldest)
	before, err := client.Get(ctx, "", clientv3.WithPrefix())
	require.NoError(t, err)

	proxy.Upgrade()
	proxy.WaitReady()
	client = rig.Client(t, proxy.Addr)
	after, err := client.Get(ctx, "", clientv3.WithPrefix())
	require.NoError(t, err)
	require.Len(t, after.Kvs, 2)
	require.EqualExportedValues(t, before.Kvs, after.Kvs)
	require.Equal(t, before.Header.ClusterId, after.Header.ClusterId)
	require.Equal(t, before.Header.MemberId, after.Header.MemberId)
	require.Equal(t, before.Header.Revision+1, rig.Put(t, client, "new", ""))

	require.Equal(t, "second", string((<-client.Watch(ctx, "config", clientv3.WithRev(oldest))).Events[0].Kv.Value))
	require.Equal(t, oldest, (<-client.Watch(ctx, "config", clientv3.WithRev(compacted))).CompactRevision)
	rig.Must(t)(client.Revoke(ctx, lease.ID))
	require.Empty(t, get(t, client, "leased"))
}

func TestReleasedStandbysUpgradeOneAtATime(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 4, setup{released: rig.Binary(t, "released")})
	worker := f.proxies[0]
	putEventually(t, worker.client, "kept", "from the release")
	before := members(t, worker.client)
	awaitStored(t, worker, "members")
	// From here on, the worker finds the cluster only through the members that it has remembered.
	f.service.Kill()

	for _, n := range f.voters {
		n.Upgrade()
		n.awaitRole("voter")
		requireAllServe(t, f.nodes...)
	}
	worker.Upgrade()
	worker.awaitRole("proxy")
	require.Equal(t, "from the release", get(t, worker.client, "kept"))
	require.Equal(t, before, members(t, worker.client))
}

// The release takes no login at a member with JWTs until it has probed another voter's tokens.
func TestReleasedStandbysWithJWTsTakeLoginsThroughoutAnUpgrade(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{released: rig.Binary(t, "released")}.asRoot().withTokens(newJWT(t)))
	rig.EnableAuth(t, cheapLogins{rig.Client(t, f.voters[0].clientAddr)}, rootPassword)
	for _, upgraded := range f.voters {
		upgraded.Upgrade()
		upgraded.awaitRole("voter")
		for _, n := range f.voters {
			portAt(t, upgraded.clientAddr).awaitAccepts(portAt(t, n.clientAddr).login())
		}
	}
}

func TestAReleasedSeatFileKeepsAVoterWithoutDataFromVoting(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{released: rig.Binary(t, "released")})
	lost := f.voters[0]
	awaitStored(t, lost, "seats")
	// With every peer down, only the seat file says that this member has run before.
	for _, n := range f.nodes {
		n.Kill()
	}
	require.NoError(t, os.RemoveAll(lost.dataDir))

	lost.Upgrade()
	lost.awaitLog("data is gone")
	require.NoDirExists(t, filepath.Join(lost.dataDir, "member"))
}

func TestAReleasedPlanIsCarriedThrough(t *testing.T) {
	t.Parallel()
	s := beginReplacementOn(t, rig.Binary(t, "released"), point{method: "MemberPromote"})
	s.hold.await(t)
	s.node.Kill()
	s.gate.open()
	require.Contains(t, get(t, s.client, planKey), "joining")
	learner := members(t, s.client)["heir (learner)"]

	s.node.Upgrade()
	awaitVoters(t, s.client, "m0", "m1", "heir")
	s.node.awaitRole("voter")
	require.Equal(t, learner, members(t, s.client)["heir"], "the promotion was begun again")
}

// awaitStored waits for a node's file in one directory of Caddy's storage.
func awaitStored(t *testing.T, n *node, dir string) {
	t.Helper()
	eventually(t, n.name+" to store its "+dir, func() bool {
		files, _ := filepath.Glob(filepath.Join(n.DataDir, "etcd", dir, "*.json"))
		return len(files) == 1
	})
}
