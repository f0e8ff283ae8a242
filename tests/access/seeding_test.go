package access

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestALongHistoryIsSeededWithoutRootFromEveryUpstream(t *testing.T) {
	t.Parallel()
	const revisions = 3500
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin := etcd.Client()
	var writers errgroup.Group
	writers.SetLimit(16)
	for i := range revisions {
		writers.Go(func() error {
			_, err := admin.Put(ctx, fmt.Sprint("key", i%100), fmt.Sprint(i))
			return err
		})
	}
	require.NoError(t, writers.Wait())
	// It never calls itself healthy once auth is on.
	theirs := rig.StartGRPCProxy(t, []string{etcd.Addr})
	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	history := func(addr string) []string {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		return events(t, clientAs(t, addr, "mirror").Watch(ctx, "key", clientv3.WithPrefix(), clientv3.WithRev(1)), revisions)
	}
	want := history(etcd.Addr)

	upper := startProxy(t, etcd.Addr, credential("mirror"), "")
	require.Equal(t, want, history(upper.Addr))
	for _, addr := range []string{upper.Addr, theirs.Addr} {
		lower := startProxy(t, addr, credential("mirror"), "")
		require.Equal(t, want, history(lower.Addr))
		require.NotContains(t, lower.Log(), "cannot go on")
	}
}
