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
	next := c.Besides(leader, follower)[0]
	p := startProxy(t, "", follower.Addr)

	h := rig.StartHolders(t, p.Addr, holders, ttl)
	c.MoveLeader(next, (*rig.Etcd).Client)
	time.Sleep(ttl + 2*time.Second)
	require.Zero(t, h.Lost(follower))
	require.Positive(t, next.Metric(streamsOpened), "renewals go straight to the new leader")
}

func TestHoldersKeepTheirLeasesWhenTheLeaderFallsSilent(t *testing.T) {
	loseTheWayToTheLeader(t, (*rig.Link).Cut)
}

func TestHoldersKeepTheirLeasesWhenTheConnectionToTheLeaderIsReset(t *testing.T) {
	loseTheWayToTheLeader(t, (*rig.Link).Drop)
}

// loseTheWayToTheLeader requires that no lease ends. The leader's term goes on.
func loseTheWayToTheLeader(t *testing.T, lose func(*rig.Link)) {
	t.Parallel()
	const holders, ttl = 400, 5 * time.Second
	c := rig.NewCluster(t, 3, rig.EtcdOptions{PeerRoundTrip: 200 * time.Millisecond, Flags: []string{"--election-timeout=2000"}})
	links := map[*rig.Etcd]*rig.Link{}
	for _, m := range c.Members {
		links[m] = rig.NewLink(t, m.Addr)
		m.Flags = []string{"--advertise-client-urls=http://" + links[m].Addr}
	}
	c.Start()
	leader, follower := c.Leader(), c.Follower()
	p := startProxy(t, "", links[follower].Addr)

	h := rig.StartHolders(t, p.Addr, holders, ttl)
	rig.Eventually(t, "renewals to go to the leader", func() bool { return leader.Metric(streamsOpened) > 0 })
	lose(links[leader])
	time.Sleep(ttl + 2*time.Second)
	require.Zero(t, h.Lost(follower))
}
