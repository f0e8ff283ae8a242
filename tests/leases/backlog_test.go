package leases

import (
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A strict renewal needs a read. If each that waited made its own while etcd was slow, they
// would keep etcd from ever catching up.
func TestRenewalsThatPileUpDoNotAddToASlowEtcdsLoad(t *testing.T) {
	const streams, each, read = 100, 400, pb.KV_Range_FullMethodName
	etcd := rig.StartEtcd(t)
	relay := rig.NewRelay(t, etcd.Addr)
	p := startProxy(t, strict+"member_sync off", relay.Addr)
	l := grant(t, rig.Client(t, p.Addr), longTTL)
	leases, ctx := pb.NewLeaseClient(rig.Conn(t, p.Addr)), rig.Bounded(t)

	release, before := relay.Hold(read), relay.Calls(read)
	open := make([]pb.Lease_LeaseKeepAliveClient, streams)
	for i := range open {
		var err error
		open[i], err = leases.LeaseKeepAlive(ctx)
		require.NoError(t, err)
		for range each {
			require.NoError(t, open[i].Send(&pb.LeaseKeepAliveRequest{ID: l.id}))
		}
	}
	rig.Eventually(t, "etcd to make the renewals, and the proxy to turn from its mirror to etcd", func() bool {
		return etcd.Metric("etcd_debugging_lease_renewed_total") >= streams*each && relay.Calls(read) > before+100
	})
	require.Less(t, relay.Calls(read)-before, 200)
	require.Less(t, p.Metric("go_goroutines"), float64(streams*each/2))

	release()
	for _, stream := range open {
		for range each {
			resp, err := stream.Recv()
			require.NoError(t, err)
			require.EqualValues(t, longTTL, resp.TTL)
		}
	}
}
