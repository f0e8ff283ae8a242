package standby

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestFiveNodesOnATokenOfThree(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 5, setup{}.replacingAfter("10m"))
	seats := members(t, f.proxies[0].client)
	requireWhole := func() {
		t.Helper()
		for _, n := range f.voters {
			n.awaitRole("voter")
			require.Equal(t, seats, members(t, rig.Client(t, n.clientAddr)))
		}
		for _, n := range f.proxies {
			n.awaitRole("proxy")
			require.NoDirExists(t, filepath.Join(n.dataDir, "member"))
		}
		requireAllServe(t, f.nodes...)
	}

	t.Log("three vote, two are proxies, and all serve")
	require.Len(t, f.proxies, 2)
	awaitVoters(t, f.proxies[0].client, names(f.voters...)...)
	requireWhole()

	t.Log("a reload never restarts a member")
	for _, n := range f.voters {
		stream, err := pb.NewLeaseClient(rig.Conn(t, n.clientAddr)).LeaseKeepAlive(t.Context())
		require.NoError(t, err)
		n.reload(f.setup)
		n.reload(setup{cluster: f.cluster + "\nmember_sync 5s", standby: f.standby + "\nauto_compaction 2h"})
		bad := n.options(f.setup)
		bad.Handler = "cluster absent"
		require.Error(t, n.Reconfigure(bad))
		require.ErrorContains(t, n.Reconfigure(n.options(setup{cluster: f.cluster, standby: "quota 1GiB"})), "this one changes quota")
		n.promote("")

		require.NoError(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: 1}))
		_, err = stream.Recv()
		require.NoError(t, err, "a stream to the member itself")
		require.Equal(t, 1, strings.Count(n.Log(), "hosting a member"))
	}

	t.Log("a crashed voter that returns in time keeps its seat")
	f.voters[0].Kill()
	f.proxies[0].awaitLog("a voter is down")
	f.voters[0].Restart()
	requireWhole()

	t.Log("the cluster is whole after a full stop, without the discovery service")
	putEventually(t, f.nodes[0].client, "kept", "across the stop")
	f.service.Kill()
	stopAll(t, f.nodes)
	for _, n := range f.nodes {
		n.Restart()
	}
	requireWhole()
	require.Equal(t, "across the stop", get(t, f.proxies[1].client, "kept"))
	requireNoPlanEver(t, f.nodes[0].client)
	for _, n := range f.nodes {
		require.NotContains(t, n.Log(), f.token)
	}
}

func stopAll(t *testing.T, nodes []*node) {
	t.Helper()
	exits := make(chan error, len(nodes))
	for _, n := range nodes {
		go func() { exits <- n.Stop() }()
	}
	for range nodes {
		require.NoError(t, <-exits)
	}
}

func TestAVoterThatLostItsDataRejoinsOnlyAsANewMember(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{})
	lost, other := f.voters[0], f.voters[1]
	before := members(t, other.client)
	lost.Kill()
	require.NoError(t, os.RemoveAll(lost.dataDir))
	lost.Restart()
	lost.awaitLog("data is gone")
	lost.awaitRole("proxy")

	lost.refuses("", "has this node's name or peer URL")
	lost.promote("?replace=" + lost.name)
	awaitVoters(t, other.client, names(f.voters...)...)
	after := members(t, other.client)
	require.NotEqual(t, before[lost.name], after[lost.name])
	lost.promote("?replace=" + lost.name)
	require.Equal(t, after, members(t, other.client), "asking again changes nothing")

	t.Log("nor does it start under the token's ID once that has been removed")
	lost.Kill()
	require.NoError(t, os.RemoveAll(lost.dataDir))
	lost.Restart()
	eventually(t, "the second loss to be noticed", func() bool { return strings.Count(lost.Log(), "data is gone") == 2 })
	lost.awaitRole("proxy")
	require.NoDirExists(t, filepath.Join(lost.dataDir, "member"))
}

func TestAVoterThatLostItsDataKnowsItWhileEveryPeerIsDown(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{})
	lost, behind, keeper := f.voters[0], f.voters[1], f.voters[2]
	behind.Kill()
	putEventually(t, keeper.client, "acknowledged", "by two")
	lost.Kill()
	keeper.Kill()
	require.NoError(t, os.RemoveAll(lost.dataDir))
	lost.Restart()
	lost.awaitLog("data is gone")

	behind.Restart()
	keeper.Restart()
	lost.awaitRole("proxy")
	require.Equal(t, "by two", get(t, lost.client, "acknowledged"))
}

func TestTwoVotersThatLostCaddysWholeDirectoryFoundNoCluster(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{})
	lost := f.voters[1:]
	for _, n := range f.nodes {
		n.Kill()
	}
	for _, n := range lost {
		require.NoError(t, os.RemoveAll(n.dataDir))
		require.NoError(t, os.RemoveAll(n.DataDir))
		n.Restart()
	}
	for _, n := range lost {
		n.awaitLog("data is gone")
		n.Restart()
	}
	for _, n := range lost {
		// This waits for some seconds, in which the two would have elected a leader.
		n.refuses("", "no quorum")
		require.False(t, n.Ready())
		require.NoDirExists(t, filepath.Join(n.dataDir, "member"))
	}
}

func TestAFirstMemberIsMarkedAsHostedBeforeItsNodeIsReady(t *testing.T) {
	t.Parallel()
	service := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	n := startNode(t, "only", setup{cluster: fmt.Sprintf("discover %s %s", service.Mint(1), service.Addr)})
	n.WaitReady()
	marks, err := n.client.Get(t.Context(), hostedPrefix, clientv3.WithPrefix())
	require.NoError(t, err)
	require.EqualValues(t, 1, marks.Count)
}

func TestVotersNeedOnlyTheirDataToStartAgain(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{})
	f.service.Kill()
	for _, n := range f.nodes {
		n.Kill()
		require.NoError(t, os.RemoveAll(n.DataDir))
	}
	first := f.nodes[0]
	first.Restart()
	eventually(t, "the member to run again", func() bool { return first.role() == "voter" })

	t.Log("a member without a quorum lets go of its data when it is stopped")
	require.NoError(t, first.Reconfigure(rig.ProxyOptions{Cluster: f.cluster}))
	first.reload(f.setup)
	renamed := first.options(f.setup)
	renamed.Cluster, renamed.Global = f.cluster, "etcd other {\n"+renamed.Cluster+"\n}"
	require.ErrorContains(t, first.Reconfigure(renamed), "cannot change names")

	for _, n := range f.nodes[1:] {
		n.Restart()
	}
	requireAllServe(t, f.nodes...)
	first.awaitRole("voter")
}

func TestAFirstMemberThatComesLateTakesItsSeat(t *testing.T) {
	t.Parallel()
	for name, serviceGone := range map[string]bool{"by its token": false, "by endpoints": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			service := rig.StartDiscovery(t, rig.DiscoveryOptions{})
			token := service.Mint(3)
			s := setup{cluster: fmt.Sprintf("discover %s %s", token, service.Addr)}
			late := startNode(t, "late", s)
			late.awaitRegistration(service, token)
			late.Kill()
			a, b := startNode(t, "a", s), startNode(t, "b", s)
			requireAllServe(t, a, b)

			if serviceGone {
				service.Kill()
				late.Restart()
				late.reload(setup{cluster: "endpoints " + a.clientAddr})
			} else {
				late.Restart()
			}
			late.awaitRole("voter")
			require.Len(t, members(t, rig.Client(t, late.clientAddr)), 3)
			requireNoPlanEver(t, a.client)
		})
	}
}

func TestFirstMembersThatWereDownAsTheirTokenFilledFoundTheCluster(t *testing.T) {
	t.Parallel()
	service := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	token := service.Mint(3)
	s := setup{cluster: fmt.Sprintf("discover %s %s", token, service.Addr)}
	nodes := []*node{startNode(t, "a", s), startNode(t, "b", s)}
	for _, n := range nodes {
		n.awaitRegistration(service, token)
		n.Kill()
	}
	plain := rig.StartJoiner(t, rig.Binary(t, "etcd"), "plain", "--discovery-token="+token, "--discovery-endpoints="+service.URL)
	service.WaitRegistered(token, 3)
	for _, n := range nodes {
		n.Restart()
	}
	plain.WaitReady()
	for _, n := range nodes {
		n.awaitRole("voter")
	}
	requireAllServe(t, nodes...)
}

func (n *node) awaitRegistration(service *rig.Discovery, token string) {
	n.t.Helper()
	eventually(n.t, n.name+" to register", func() bool {
		_, page := service.Request(http.MethodGet, "/"+token, "")
		return strings.Contains(page, n.peerAddr)
	})
}

func TestAReloadCorrectsATokenThatWouldNeverFill(t *testing.T) {
	t.Parallel()
	service := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	under := func(token string) setup { return setup{cluster: fmt.Sprintf("discover %s %s", token, service.Addr)} }
	wrong := service.Mint(3)
	n := startNode(t, "only", under(wrong))
	n.awaitRegistration(service, wrong)
	n.reload(under(service.Mint(1)))
	n.awaitRole("voter")
	requireAllServe(t, n)
}

func TestAMemberOfAnotherClusterIsLeftAlone(t *testing.T) {
	t.Parallel()
	own, other := rig.StartEtcd(t), rig.StartEtcd(t)
	n := startNode(t, "moved", endpoints(own))
	n.WaitReady()
	n.promote("")

	n.reload(endpoints(other))
	n.awaitLog("data_dir holds a member of cluster")
	n.awaitRole("proxy")
	n.refuses("", "not of this cluster")
	// Its own cluster of two needs it for this.
	putEventually(t, own.Client(), "still", "a quorum")
	require.DirExists(t, filepath.Join(n.dataDir, "member"))
}
