package standby

import (
	"context"
	"encoding/base64"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestHostedMembersFormAndAreReplacedOverTLS(t *testing.T) {
	t.Parallel()
	clients, peers := newIdentity(t, "client"), newIdentity(t, "peer")
	f := startFleet(t, 4, setup{cluster: clients.block("tls"), standby: clients.block("client_tls") + peers.block("peer_tls")})
	dead, heir := f.voters[0], f.proxies[0]
	requireAllServe(t, f.nodes...)
	dead.Kill()

	t.Log("a node that the peers would not trust removes nobody")
	heir.reload(setup{cluster: f.cluster, standby: clients.block("client_tls") + clients.block("peer_tls")})
	heir.refuses("?replace="+dead.name, "check peer_tls")
	require.Contains(t, members(t, heir.client), dead.name)

	heir.reload(f.setup)
	heir.promote("?replace=" + dead.name)
	for _, n := range without(f.nodes, dead) {
		clients.requireOnly(t, n.clientAddr, peers)
		peers.requireOnly(t, n.peerAddr, clients)
	}
	requireAllServe(t, without(f.nodes, dead)...)
}

func TestAnEmbeddedMemberServesTLSAndIsJoinedOverIt(t *testing.T) {
	t.Parallel()
	clients, peers := newIdentity(t, "client"), newIdentity(t, "peer")
	secure := clients.block("client_tls") + peers.block("peer_tls")
	clientAddr, peerAddr, dir := rig.Addr(t), rig.Addr(t), t.TempDir()
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Cluster: "embedded {\ndata_dir " + dir + "\nclient_url " + clientAddr + "\npeer_url " + peerAddr + secure + "}",
	})
	clients.requireOnly(t, clientAddr, peers)
	peers.requireOnly(t, peerAddr, clients)
	socket, err := os.Stat(filepath.Join(dir, "client.sock"))
	require.NoError(t, err)
	require.EqualValues(t, 0o600, socket.Mode().Perm())
	require.EqualValues(t, 1, proxy.Metric(`caddy_etcd_role{role="voter"}`))
	putEventually(t, rig.Client(t, proxy.Addr), "from", "embedded")

	second := startNode(t, "second", setup{cluster: "endpoints " + clientAddr + clients.block("tls"), standby: secure})
	second.WaitReady()
	second.promote("")
	direct := rig.ClientWith(t, clientv3.Config{Endpoints: []string{second.clientAddr}, TLS: clients.presenting(t, clients)})
	require.Equal(t, "embedded", get(t, direct, "from"))
}

const rootPassword = "root-secret"

// writerUser may do anything to keys.
var writerUser = rig.NewUser("writer", "writer-secret", rig.ReadWrite(""))

// cheapLogins adds users whose passwords are quick to check. A hosted member has no
// --bcrypt-cost, and under -race its default makes a login take seconds.
type cheapLogins struct{ *clientv3.Client }

func (c cheapLogins) UserAdd(ctx context.Context, name, password string) (*clientv3.AuthUserAddResponse, error) {
	hash, err := bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost)
	if err != nil {
		return nil, err
	}
	added, err := c.Client.UserAdd(ctx, name, "replaced")
	if err != nil {
		return nil, err
	}
	cheap := &pb.AuthUserChangePasswordRequest{Name: name, HashedPassword: base64.StdEncoding.EncodeToString(hash)}
	_, err = pb.NewAuthClient(c.ActiveConnection()).UserChangePassword(ctx, cheap)
	return added, err
}

func TestPromotionNeedsRootAndWorksWithItsPassword(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{Flags: []string{"--bcrypt-cost=4"}})
	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	// With the leader among the endpoints, the proxy may log in there.
	as := func(user string) setup {
		return setup{cluster: endpoints(etcd.Members...).cluster + "\nmember_sync off\nusername " + user + "\npassword " + user + "-secret"}
	}
	n := startNode(t, "heir", as("writer"))
	n.WaitReady()
	n.refuses("", "needs the root role")
	n.reload(as("root"))
	n.promote("")
	require.NotContains(t, n.Log(), "-secret")
}

func TestPromotionWorksThroughAFollowerWithRootsCertificate(t *testing.T) {
	t.Parallel()
	root := newIdentity(t, "root")
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{ClientTLS: root.presenting(t, root), Flags: []string{
		"--bcrypt-cost=4", "--client-cert-auth", "--trusted-ca-file=" + root.cert, "--cert-file=" + root.cert, "--key-file=" + root.key,
	}})
	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	n := startNode(t, "heir", setup{
		cluster: endpoints(etcd.Follower()).cluster + "\nmember_sync off" + root.block("tls"), standby: root.block("client_tls"),
	})
	n.WaitReady()
	n.promote("")
	awaitVoters(t, etcd.Client(), "m0", "m1", "m2", "heir")
}
