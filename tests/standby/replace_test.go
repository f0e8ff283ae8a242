package standby

import (
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestALeaderKilledUnderWritesIsReplacedByHand(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 5, setup{})
	dead, heir := f.leader(t), f.proxies[0]
	writes := startLoad(t, without(f.nodes, dead))
	dead.Kill()

	out, err := heir.command("promote", "--replace", dead.name)
	require.NoError(t, err, out)
	require.Regexp(t, `default +\w+ +voter`, out)
	voters := append(without(f.voters, dead), heir)
	awaitVoters(t, heir.client, names(voters...)...)
	writes.verify(rig.Client(t, heir.clientAddr))

	t.Log("the removed voter returns as a proxy")
	dead.Restart()
	dead.awaitSetAside()
	requireAllServe(t, f.nodes...)

	t.Log("the new membership survives a crash of all five, without the discovery service")
	f.service.Kill()
	for _, n := range f.nodes {
		n.Kill()
	}
	for _, n := range f.nodes {
		n.Restart()
	}
	for _, n := range voters {
		n.awaitRole("voter")
	}
	dead.awaitRole("proxy")
	requireAllServe(t, f.nodes...)
	awaitVoters(t, dead.client, names(voters...)...)
}

func TestAVoterKilledUnderWritesIsReplacedUnaskedByOneOfTwoStandbys(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 5, setup{}.replacingAfter("3s"))
	dead := f.voters[0]
	writes := startLoad(t, without(f.nodes, dead))
	dead.Kill()

	heir := -1
	eventually(t, "a standby to vote", func() bool {
		heir = slices.IndexFunc(f.proxies, func(n *node) bool { return n.role() == "voter" })
		return heir >= 0
	})
	voters := names(append(without(f.voters, dead), f.proxies[heir])...)
	awaitVoters(t, f.voters[1].client, voters...)
	writes.verify(rig.Client(t, f.proxies[heir].clientAddr))

	dead.Restart()
	dead.awaitSetAside()
	f.proxies[1-heir].awaitRole("proxy")
	require.NotContains(t, f.proxies[1-heir].Log(), "joining as a learner")
	awaitVoters(t, dead.client, voters...)
}

func TestAFrozenVoterIsReplacedAndThawsAsAProxy(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 4, setup{}.replacingAfter("3s"))
	frozen, heir := f.leader(t), f.proxies[0]
	frozen.Freeze()
	heir.awaitRole("voter")
	frozen.Thaw()
	frozen.awaitSetAside()
	requireAllServe(t, f.nodes...)

	t.Log("it can take a seat again, in the same process")
	heir.Kill()
	frozen.awaitRole("voter")
	awaitVoters(t, frozen.client, names(f.voters...)...)
}

func TestTwoStandbysAskedAtOnceNeverBothTakeOneSeat(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{})
	gates := []*gate{newGate(t, etcd.Members[0]), newGate(t, etcd.Members[1])}
	nodes := []*node{startNode(t, "a", gates[0].setup()), startNode(t, "b", gates[1].setup())}
	etcd.Members[2].Kill()
	requireAllServe(t, nodes...)

	// Each has found the seat free before either's plan reaches etcd.
	holds := []*hold{gates[0].holdAt(point{method: "Txn"}), gates[1].holdAt(point{method: "Txn"})}
	answers := []<-chan answer{nodes[0].beginPromotion("?replace=m2"), nodes[1].beginPromotion("?replace=m2")}
	for _, h := range holds {
		h.await(t)
	}
	for _, h := range holds {
		close(h.released)
	}
	got := []answer{<-answers[0], <-answers[1]}
	require.ElementsMatch(t, []int{http.StatusOK, http.StatusConflict}, []int{got[0].code, got[1].code}, got)
	winner := slices.IndexFunc(got, func(a answer) bool { return a.code == http.StatusOK })
	awaitVoters(t, nodes[0].client, "m0", "m1", nodes[winner].name)
	require.Zero(t, gates[1-winner].count("MemberAdd"))
	nodes[1-winner].refuses("?replace=m2", "no member named")
}

func TestAStandbyThatWakesAfterItsSeatWasTakenGivesWay(t *testing.T) {
	t.Parallel()
	s := beginReplacement(t, point{method: "MemberAdd"})
	s.hold.await(t)
	s.node.Freeze()
	spare := startNode(t, "spare", endpoints(s.etcd.Members[0]).replacingAfter("1h"))
	awaitVoters(t, s.client, "m0", "m1", "spare")

	// Its request arrives after all, and adds a learner that no plan mentions.
	eventually(t, "etcd to count the new voter as healthy", func() bool {
		added, err := s.client.MemberAddAsLearner(t.Context(), []string{"http://" + rig.Addr(t)})
		if err == nil {
			_, err = s.client.MemberRemove(t.Context(), added.Member.ID)
			require.NoError(t, err)
		}
		return err == nil
	})
	close(s.hold.released)
	eventually(t, "the late learner", func() bool { return len(members(t, s.client)) == 4 })
	s.node.Thaw()
	s.node.awaitLog("another node took its plan away")
	awaitVoters(t, s.client, "m0", "m1", "spare")
	s.node.awaitRole("proxy")
	spare.awaitRole("voter")
	require.Zero(t, s.gate.count("MemberPromote"))
}

func TestAVoterThatComesBackBeforeItsRemovalKeepsItsSeat(t *testing.T) {
	t.Parallel()
	s := beginReplacement(t, point{method: "MemberRemove"})
	s.hold.await(t)
	s.etcd.Start()
	got := <-s.answered
	require.Equal(t, http.StatusBadGateway, got.code, got.body)
	require.Contains(t, got.body, "has come back")
	awaitVoters(t, s.client, "m0", "m1", "m2")
}

func TestASlowStartIsNotTakenForAnAbandonedPlan(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 5, rig.EtcdOptions{})
	living := endpoints(etcd.Members[:3]...)
	heir, witness := startNode(t, "heir", living), startNode(t, "witness", living)
	// A new member asks each of the others about the cluster, and waits for this one.
	etcd.Members[3].Freeze()
	etcd.Members[4].Kill()
	requireAllServe(t, heir, witness)
	heir.promote("?replace=m4")
	awaitVoters(t, witness.client, "m0", "m1", "m2", "m3", "heir")
}
