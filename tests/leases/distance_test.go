package leases

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A follower asks the leader for each renewal, and one stream's renewals take turns. Sixteen
// streams then carry 400 a second, and these holders need over 1,000.
func TestNoHolderLosesItsLeaseThroughAFollowerThatIsFarFromItsLeader(t *testing.T) {
	const holders, ttl = 2000, 5 * time.Second
	c := rig.Cluster(t, 3, rig.EtcdOptions{PeerRoundTrip: 40 * time.Millisecond})
	leader, follower := c.Leader(), c.Follower()
	p := startProxy(t, "", follower.Addr)

	h := rig.StartHolders(t, p.Addr, holders, ttl)
	time.Sleep(ttl)
	require.Zero(t, h.Lost(follower))
	require.Less(t, statusOf(t, p).Streams, int64(holders/2), "the holders still share streams")
	c.MoveLeader(c.Besides(leader, follower)[0], (*rig.Etcd).Client)
	time.Sleep(ttl + 2*time.Second)
	require.Zero(t, h.Lost(follower))
}
