package standby

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func embeddedWith(lines ...string) rig.ProxyOptions {
	return rig.ProxyOptions{Cluster: "embedded {\n" + strings.Join(lines, "\n") + "\n}"}
}

func accepts(addr string) bool {
	conn, err := net.Dial("tcp", addr)
	return err == nil && conn.Close() == nil
}

// awaitCompaction writes a key twice, and waits until the first value is gone.
func awaitCompaction(t *testing.T, client *clientv3.Client) {
	t.Helper()
	old := putEventually(t, client, "key", "old")
	putEventually(t, client, "key", "new")
	eventually(t, "compaction", func() bool {
		_, err := client.Get(rig.Bounded(t), "key", clientv3.WithRev(old))
		return errors.Is(err, rpctypes.ErrCompacted)
	})
}

func TestAReloadChangesARunningMemberOrIsRefused(t *testing.T) {
	t.Parallel()
	own, other := newIdentity(t, "own"), newIdentity(t, "other")
	clientAddr, peerAddr := rig.Addr(t), rig.Addr(t)
	ca := t.TempDir() + "/ca.pem"
	require.NoError(t, os.Link(own.cert, ca))
	clientURL := "client_url " + clientAddr
	clientTLS := fmt.Sprintf("client_tls {\nca %s\ncert %s\nkey %s\n}", ca, own.cert, own.key)
	proxy := rig.StartProxy(t, embeddedWith(clientURL, clientTLS))

	for setting, changed := range map[string]rig.ProxyOptions{
		"client_tls, client_url": embeddedWith(),
		"client_url":             embeddedWith("client_url "+rig.Addr(t), clientTLS),
		"client_tls":             embeddedWith(clientURL, other.block("client_tls")),
		"peer_url":               embeddedWith(clientURL, clientTLS, "peer_url "+peerAddr),
		"quota":                  embeddedWith(clientURL, clientTLS, "quota 1GiB"),
		"auth_token":             embeddedWith(clientURL, clientTLS, "auth_token "+newJWT(t)),
	} {
		require.ErrorContains(t, proxy.Reconfigure(changed), "this one changes "+setting)
	}
	require.NoError(t, proxy.Reconfigure(embeddedWith(clientURL, clientTLS, "quota 8GiB", "auth_token simple", "auto_compaction 1s")))
	awaitCompaction(t, rig.Client(t, proxy.Addr))

	require.NoError(t, os.Remove(ca))
	require.NoError(t, os.Link(other.cert, ca))
	require.ErrorContains(t, proxy.Reconfigure(proxy.Options), "this one changes the ca file of client_tls")
}

func TestAnEmbeddedMemberWithANewPeerURLCanBeJoined(t *testing.T) {
	t.Parallel()
	proxy := rig.StartProxy(t, embeddedWith("peer_url "+rig.Addr(t)))
	rig.EnableAuth(t, cheapLogins{rig.Client(t, proxy.Addr)}, rootPassword)

	// The member is stopped in between, as it is by a restart.
	clientAddr, peerAddr := rig.Addr(t), rig.Addr(t)
	require.NoError(t, proxy.Reconfigure(rig.ProxyOptions{Endpoints: []string{clientAddr}}))
	require.NoError(t, proxy.Reconfigure(embeddedWith("client_url "+clientAddr, "peer_url "+peerAddr)))
	root := rootClient(t, clientAddr)
	eventually(t, "the member list to have the new URL", func() bool {
		list, err := root.MemberList(rig.Bounded(t))
		return err == nil && list.Members[0].PeerURLs[0] == "http://"+peerAddr
	})
	second := startNode(t, "second", setup{cluster: "endpoints " + clientAddr}.asRoot())
	second.WaitReady()
	second.promote("")
}

func TestAHostNameBindsOnlyWhatItResolvesTo(t *testing.T) {
	t.Parallel()
	// With capitals this is looked up in the hosts file, as any name is.
	clientPort, peerPort := rig.Port(rig.Addr(t)), rig.Port(rig.Addr(t))
	proxy := rig.StartProxy(t, embeddedWith("client_url LocalHost:"+clientPort, "peer_url LocalHost:"+peerPort))
	for _, port := range []string{clientPort, peerPort} {
		require.True(t, accepts("127.0.0.1:"+port))
		require.False(t, accepts("127.0.0.2:"+port))
	}
	list, err := rig.Client(t, "127.0.0.1:"+clientPort).MemberList(rig.Bounded(t))
	require.NoError(t, err)
	require.Equal(t, []string{"http://LocalHost:" + clientPort}, list.Members[0].ClientURLs)
	require.True(t, proxy.Ready())
}

func TestAStandbyThatLeadsLeavesHistoryAndQuotaToTheCluster(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 2, rig.EtcdOptions{Flags: []string{"--auto-compaction-retention=1s", fmt.Sprint("--quota-backend-bytes=", 9<<30)}})
	// The first member in the list leads, and is relieved later.
	founders, relieved, other := members(t, etcd.Client()), 0, 1
	if founders["m1"] < founders["m0"] {
		relieved, other = other, relieved
	}
	if etcd.Leader() != etcd.Members[relieved] {
		etcd.MoveLeader(etcd.Members[relieved], (*rig.Etcd).Client)
	}
	n := startNode(t, "guest", endpoints(etcd.Members...))
	n.WaitReady()
	n.promote("")
	seats, hosted := members(t, n.client), rig.Client(t, n.clientAddr)
	status := func() *clientv3.StatusResponse {
		return retry(t, "the status", func(ctx context.Context) (*clientv3.StatusResponse, error) { return hosted.Status(ctx, n.clientAddr) })
	}
	leadFrom := func(leader int) {
		direct := etcd.Members[leader].Client()
		retry(t, "the leader to move", func(ctx context.Context) (*clientv3.MoveLeaderResponse, error) {
			return direct.MoveLeader(ctx, seats["guest"])
		})
	}
	require.EqualValues(t, 9<<30, status().DbSizeQuota)

	t.Log("it passes the lead on, though not to the member that was relieved of it, so the cluster's own retention holds")
	leadFrom(relieved)
	awaitCompaction(t, hosted)
	require.Equal(t, seats[fmt.Sprint("m", other)], status().Leader)
	n.awaitLog("passing the lead on")

	t.Log("with a setting of its own it compacts by that")
	n.reload(setup{cluster: endpoints(etcd.Members...).cluster, standby: "auto_compaction 1s"})
	leadFrom(other)
	awaitCompaction(t, hosted)
	require.Equal(t, seats["guest"], status().Leader)
}
