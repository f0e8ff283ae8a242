package access

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAWaitingCallWhoseTokenGoesStaleQueuesOnce(t *testing.T) {
	t.Parallel()
	ctx := rig.Bounded(t)
	n := startTenancy(t, identityKinds["password"], tokenKinds["jwt"](t, 600)...)
	conn := n.conn("tenant-a")
	for kind, wait := range map[string]func(ctx context.Context, name string, lease int64) string{
		"lock": func(ctx context.Context, name string, lease int64) string {
			return verdictOf(v3lockpb.NewLockClient(conn).Lock(ctx, &v3lockpb.LockRequest{Name: []byte(name), Lease: lease}))
		},
		"election": func(ctx context.Context, name string, lease int64) string {
			return verdictOf(v3electionpb.NewElectionClient(conn).Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte(name), Lease: lease}))
		},
	} {
		for _, c := range []struct {
			name  string
			lease clientv3.LeaseID
			want  string
		}{
			// This is what etcd tells a client that has a JWT of its own.
			{"tenant-a/" + kind + "-without-lease", clientv3.NoLease, "revision of auth store is old"},
			{"tenant-a/" + kind + "-with-lease", grant(t, n.root), allowed},
		} {
			queued := func() int64 {
				resp, err := n.root.Get(ctx, c.name+"/", clientv3.WithPrefix(), clientv3.WithCountOnly())
				require.NoError(t, err)
				return resp.Count
			}
			holder := grant(t, n.root)
			require.Equal(t, allowed, wait(ctx, c.name, int64(holder)))
			// A token that is stale before the call does not fail it.
			addRole(t, n.root, c.name+" before")
			watchers := n.etcd.Metric("etcd_debugging_mvcc_watcher_total")
			verdict := make(chan string, 1)
			go func() { verdict <- wait(ctx, c.name, int64(c.lease)) }()
			rig.Eventually(t, "the call to wait", func() bool {
				return queued() == 2 && n.etcd.Metric("etcd_debugging_mvcc_watcher_total") > watchers
			})

			addRole(t, n.root, c.name+" during")
			rig.Must(t)(n.root.Revoke(ctx, holder))
			require.Contains(t, <-verdict, c.want, c.name)
			require.EqualValues(t, 1, queued(), c.name)
			rig.Eventually(t, "etcd to drop the call's watch", func() bool { return n.etcd.Metric("etcd_debugging_mvcc_watcher_total") <= watchers })
		}
	}
}
