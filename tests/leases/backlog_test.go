package leases

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A strict renewal needs a read. If each that waited made its own while etcd was slow, they
// would keep etcd from ever catching up.

const readMethod = pb.KV_Range_FullMethodName

func TestRenewalsThatPileUpDoNotAddToAStalledEtcdsLoad(t *testing.T) {
	const renewals = 40_000
	relay := rig.NewRelay(t, rig.StartEtcd(t).Addr)
	p := startProxy(t, strict+"member_sync off", relay.Addr)
	l := grant(t, rig.Client(t, p.Addr), longTTL)

	release, before, began := relay.Hold(readMethod), relay.Calls(readMethod), time.Now()
	awaitReplies := renewMany(t, p, l, renewals)
	rig.Eventually(t, "thousands of renewals to wait, and the proxy to turn from its mirror to etcd", func() bool {
		return p.Metric("go_goroutines") > renewals/3 && relay.Calls(readMethod) > before+100
	})
	// A read is given up after ten seconds, and another takes its place.
	reads, rounds := relay.Calls(readMethod)-before, 1+int(time.Since(began)/(10*time.Second))
	require.Less(t, reads, 200*rounds)
	// Go runs each timeout that expires on a brief goroutine of its own, and thousands expire together.
	rig.Eventually(t, "most renewals to wait without a goroutine", func() bool { return p.Metric("go_goroutines") < renewals/2 })

	release()
	awaitReplies()
}

func TestRenewalsShareTheReadsOfASlowEtcd(t *testing.T) {
	const renewals = 8000
	relay := rig.NewRelay(t, rig.StartEtcd(t).Addr)
	p := startProxy(t, strict+"member_sync off", relay.Addr)
	l := grant(t, rig.Client(t, p.Addr), longTTL)

	// That is longer than the proxy waits for its mirror before it turns to etcd.
	relay.Delay(readMethod, 600*time.Millisecond)
	renewMany(t, p, l, renewals)()
	require.Less(t, relay.Calls(readMethod), renewals/2)
}

// renewMany sends n renewals, on streams that each have room for their share.
func renewMany(t *testing.T, p *rig.Proxy, l *lease, n int) (awaitReplies func()) {
	const each = 400
	leases, ctx := pb.NewLeaseClient(rig.Conn(t, p.Addr)), rig.Bounded(t)
	streams := make([]keepAlives, n/each)
	for i := range streams {
		var err error
		streams[i], err = leases.LeaseKeepAlive(ctx)
		require.NoError(t, err)
		for range each {
			send(t, streams[i], l.id)
		}
	}
	return func() {
		for _, stream := range streams {
			for range each {
				expect(t, stream, l)
			}
		}
	}
}
