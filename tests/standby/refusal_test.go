package standby

import (
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestWithoutQuorumNothingIsReconfigured(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 4, setup{}.replacingAfter("3s"))
	standby := f.proxies[0]
	seats := members(t, standby.client)
	f.voters[0].Kill()
	f.voters[1].Kill()

	// Each refusal comes only after a wait for an election, longer than replace_after.
	standby.refuses("?replace="+f.voters[0].name, "no quorum")
	out, err := standby.command("promote")
	require.Error(t, err)
	require.Contains(t, out, "no quorum")
	require.Equal(t, "proxy", standby.role())

	// A voter that is slow to return must not be taken for the fault under test.
	standby.reload(setup{cluster: f.cluster})
	f.voters[0].Restart()
	f.voters[1].Restart()
	requireAllServe(t, f.nodes...)
	require.Equal(t, seats, members(t, standby.client))
	requireNoPlanEver(t, standby.client)
}

func TestAPromotionThatIsUnsafeOrCannotWorkChangesNothing(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{})
	client := etcd.Members[0].Client()
	seats := members(t, client)
	n, twin := startNode(t, "heir", endpoints(etcd.Members...)), startNode(t, "m1", endpoints(etcd.Members...))
	requireAllServe(t, n, twin)

	n.refuses("?replace=m2", "is alive")
	n.refuses("?replace=m9", "no member named")
	twin.refuses("", "has this node's name")
	for query, code := range map[string]int{
		"?replce=m2": http.StatusBadRequest, "?replace=": http.StatusBadRequest, "?replace=m1&replace=m2": http.StatusBadRequest,
		"?cluster=absent": http.StatusNotFound,
	} {
		require.Equal(t, code, (<-n.beginPromotion(query)).code, query)
	}
	code, _ := n.Get("/etcd/promote")
	require.Equal(t, http.StatusMethodNotAllowed, code)

	etcd.Members[2].Kill()
	requireAllServe(t, n)
	n.refuses("", "would risk quorum")
	squatter, err := net.Listen("tcp", n.peerAddr)
	require.NoError(t, err)
	n.refuses("?replace=m2", "address already in use")
	require.NoError(t, squatter.Close())
	require.Equal(t, seats, members(t, client))
	requireNoPlanEver(t, client)

	n.promote(fmt.Sprintf("?replace=%x", seats["m2"]))
	n.promote("")
	n.refuses("?replace=m1", "a member already")
	awaitVoters(t, client, "m0", "m1", "heir")
}

func TestMembershipNeverChangesUnasked(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{})
	client := etcd.Members[0].Client()
	hosted := startNode(t, "hosted", endpoints(etcd.Members...))
	hosted.WaitReady()
	hosted.promote("")
	etcd.AddMember()
	seats := members(t, client)

	plainGate, idleGate := newGate(t, etcd.Members[0]), newGate(t, etcd.Members[0])
	plain := rig.StartProxy(t, rig.ProxyOptions{Cluster: plainGate.setup().cluster})
	startNode(t, "idle", idleGate.setup()).WaitReady()
	etcd.Members[2].Kill()
	hosted.Kill()
	eventually(t, "the hosted voter's presence to lapse", func() bool {
		resp, err := client.Leases(t.Context())
		return err == nil && len(resp.Leases) == 0
	})
	looks := idleGate.count("MemberList")
	eventually(t, "five more looks at the dead", func() bool { return idleGate.count("MemberList") >= looks+5 })

	code, body := plain.Post("/etcd/promote?replace=hosted")
	require.Equal(t, http.StatusConflict, code)
	require.Contains(t, body, "no standby block")
	require.EqualValues(t, 1, plain.Metric(`caddy_etcd_role{role="proxy"}`))
	for _, method := range []string{"MemberAdd", "MemberRemove", "MemberUpdate", "MemberPromote", "MoveLeader", "Put", "Txn"} {
		require.Zero(t, plainGate.count(method), "without standby: %s", method)
		require.Zero(t, idleGate.count(method), "without replace_after: %s", method)
	}
	require.Equal(t, seats, members(t, client))

	t.Log("with replace_after, only the hosted one of the two is replaced")
	startNode(t, "eager", endpoints(etcd.Members[0]).replacingAfter("1s"))
	awaitVoters(t, client, "m0", "m1", "m2", "m3", "eager")
}

func TestAPlanOfALaterReleaseIsLeftToIt(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	const later = `{"format":2,"phase":"undoing"}`
	putEventually(t, etcd.Client(), planKey, later)
	n := startNode(t, "old", endpoints(etcd))
	n.WaitReady()
	n.refuses("", "under way")
	n.refuses("", "under way")
	require.Equal(t, later, get(t, etcd.Client(), planKey))
}

func TestAConfigThatCannotWorkIsRefused(t *testing.T) {
	t.Parallel()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "embedded"})
	standby := func(lines string) string {
		return "endpoints " + rig.Addr(t) + "\nstandby {\nname n\nclient_url " + rig.Addr(t) + "\n" + lines + "\n}"
	}
	peer, both := "peer_url "+rig.Addr(t), rig.Addr(t)
	for reason, cluster := range map[string]string{
		"use this node's own address": standby("peer_url http://0.0.0.0:2380"),
		"peer_tls needs a cert":       standby(peer + "\npeer_tls {\nca ca.pem\n}"),
		"give the etcd block a tls":   standby(peer + "\nclient_tls {\nca ca.pem\ncert c.pem\nkey k.pem\n}"),
		"client_tls needs a cert":     "embedded {\nclient_tls {\ncert c.pem\nkey k.pem\n}\n}",
		"go together":                 "embedded {\nclient_url https://" + both + "\n}",
		"less than 1s":                "embedded {\nauto_compaction 1ms\n}",
		"address already in use":      fmt.Sprintf("embedded {\ndata_dir %s\nclient_url %s\npeer_url %[2]s\n}", t.TempDir(), both),
	} {
		require.ErrorContains(t, proxy.Reconfigure(rig.ProxyOptions{Cluster: cluster}), reason)
	}
	putEventually(t, rig.Client(t, proxy.Addr), "still", "serving")
}
