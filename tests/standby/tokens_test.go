package standby

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	asRoot = "\nusername root\npassword root-secret"

	// These are in the reasons for which a promotion is refused.
	needsJWT    = "has simple tokens; set auth_token"
	needsSimple = "signs JWTs; remove auth_token"
	needsKey    = "with another key or method"
)

// newJWT returns options for --auth-token, with a new key.
func newJWT(t *testing.T) string {
	t.Helper()
	return "jwt,sign-method=ES256,priv-key=" + newIdentity(t, "jwt").key
}

func (s setup) withTokens(options string) setup {
	s.standby += "\nauth_token " + options
	return s
}

func (s setup) asRoot() setup {
	s.cluster += asRoot
	return s
}

func clusterWithTokens(t *testing.T, size int, options string) *rig.EtcdCluster {
	t.Helper()
	return rig.Cluster(t, size, rig.EtcdOptions{Flags: []string{"--bcrypt-cost=4", "--auth-token=" + options}})
}

// A port is a member's or a proxy's, for calls with a chosen token.
type port struct {
	t    *testing.T
	conn *grpc.ClientConn
}

func portAt(t *testing.T, addr string) port { return port{t, rig.Conn(t, addr)} }

func (p port) tryLogin(ctx context.Context) (*pb.AuthenticateResponse, error) {
	return pb.NewAuthClient(p.conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: "root", Password: rootPassword})
}

func (p port) login() string {
	p.t.Helper()
	return retry(p.t, "a login", p.tryLogin).Token
}

func (p port) read(token string) error {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(p.t.Context(), "token", token), callTimeout)
	defer cancel()
	_, err := pb.NewKVClient(p.conn).Range(ctx, &pb.RangeRequest{Key: []byte("k")})
	return err
}

func (p port) awaitAccepts(token string) {
	p.t.Helper()
	eventually(p.t, p.conn.Target()+" to accept the token", func() bool { return p.read(token) == nil })
}

// requireNoGuessWorks tries a dot and each raft index that the cluster has reached.
// token is good at p.
func (p port) requireNoGuessWorks(token string, addrs ...string) {
	p.t.Helper()
	status := retry(p.t, "the raft index", func(ctx context.Context) (*pb.StatusResponse, error) {
		return pb.NewMaintenanceClient(p.conn).Status(metadata.AppendToOutgoingContext(ctx, "token", token), &pb.StatusRequest{})
	})
	for _, addr := range addrs {
		target := portAt(p.t, addr)
		for index := range status.RaftIndex + 1 {
			require.Error(p.t, target.read(fmt.Sprint(".", index)), "%s accepts .%d", addr, index)
		}
	}
}

// restartWith is how a member that runs is given other tokens.
func (n *node) restartWith(s setup) {
	n.t.Helper()
	require.ErrorContains(n.t, n.Reconfigure(n.options(s)), "this one changes auth_token")
	require.NoError(n.t, n.Stop())
	n.start(s)
}

func TestInAJWTClusterOnlyAMemberWithItsKeyIsPromoted(t *testing.T) {
	t.Parallel()
	jwt := newJWT(t)
	etcd := clusterWithTokens(t, 1, jwt)
	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	s := endpoints(etcd.Members...).asRoot()
	n := startNode(t, "heir", s)
	n.WaitReady()
	n.refuses("", needsJWT)
	n.reload(s.withTokens(newJWT(t)))
	n.refuses("", needsKey)
	root := rootClient(t, etcd.Members[0].Addr)
	require.Len(t, members(t, root), 1)
	requireNoPlanEver(t, root)

	n.reload(s.withTokens(jwt))
	n.promote("")
	external, hosted := portAt(t, etcd.Members[0].Addr), portAt(t, n.clientAddr)
	token := external.login()
	hosted.awaitAccepts(token)
	require.NoError(t, external.read(hosted.login()))
	portAt(t, n.Addr).awaitAccepts(token)
	external.requireNoGuessWorks(token, n.clientAddr, n.Addr)
	require.NotContains(t, n.Log(), token)
}

func TestInASimpleClusterAMemberWithJWTsIsNotPromoted(t *testing.T) {
	t.Parallel()
	etcd := clusterWithTokens(t, 1, "simple")
	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	s := endpoints(etcd.Members...).asRoot()
	n := startNode(t, "heir", s.withTokens(newJWT(t)))
	n.WaitReady()
	n.refuses("", needsSimple)
	n.reload(s.withTokens("simple"))
	n.promote("")
	portAt(t, n.clientAddr).awaitAccepts(portAt(t, etcd.Members[0].Addr).login())
}

func TestTokensAreComparedForAProxyThatHasOnlyACertificate(t *testing.T) {
	t.Parallel()
	root, jwt := newIdentity(t, "root"), newJWT(t)
	etcd := rig.Cluster(t, 1, rig.EtcdOptions{ClientTLS: root.presenting(t, root), Flags: []string{
		"--bcrypt-cost=4", "--auth-token=" + jwt,
		"--client-cert-auth", "--trusted-ca-file=" + root.cert, "--cert-file=" + root.cert, "--key-file=" + root.key,
	}})
	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	s := setup{cluster: endpoints(etcd.Members...).cluster + root.block("tls"), standby: root.block("client_tls")}
	n := startNode(t, "heir", s.withTokens(newJWT(t)))
	n.WaitReady()
	n.refuses("", needsKey)
	n.reload(s.withTokens(jwt))
	n.promote("")

	hosted := port{t, rig.Conn(t, n.clientAddr, grpc.WithTransportCredentials(credentials.NewTLS(root.presenting(t, root))))}
	hosted.awaitAccepts(hosted.login())
}

func TestASimpleMemberTakesNoGuessableTokenFromMembersWithJWTs(t *testing.T) {
	t.Parallel()
	jwt := newJWT(t)
	etcd := clusterWithTokens(t, 2, jwt)
	s := endpoints(etcd.Members...).asRoot()
	n := startNode(t, "heir", s)
	n.WaitReady()
	n.promote("")
	seats := members(t, etcd.Client())

	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	external, hosted := portAt(t, etcd.Members[0].Addr), portAt(t, n.clientAddr)
	token := external.login()
	external.requireNoGuessWorks(token, n.clientAddr, n.Addr)
	hosted.awaitAccepts(hosted.login())

	t.Log("it applies each login, as it is needed for a quorum")
	etcd.Members[1].Kill()
	external.awaitAccepts(token)
	external.requireNoGuessWorks(external.login(), n.clientAddr)
	etcd.Start()

	n.Restart()
	hosted.awaitAccepts(hosted.login())
	external.requireNoGuessWorks(external.login(), n.clientAddr)

	n.restartWith(s.withTokens(jwt))
	n.awaitRole("voter")
	hosted.awaitAccepts(external.login())
	require.Equal(t, seats, members(t, rootClient(t, n.clientAddr)))
}

func TestAMemberWithJWTsNeverGivesSimpleMembersAGuessableToken(t *testing.T) {
	t.Parallel()
	etcd := clusterWithTokens(t, 1, "simple")
	s := endpoints(etcd.Members...).asRoot()
	n := startNode(t, "heir", s.withTokens(newJWT(t)))
	n.WaitReady()
	n.promote("")
	external, hosted := portAt(t, etcd.Members[0].Addr), portAt(t, n.clientAddr)
	_, err := hosted.tryLogin(t.Context())
	require.ErrorContains(t, err, "authentication is not enabled")

	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	hosted.awaitAccepts(hosted.login())
	external.requireNoGuessWorks(external.login(), etcd.Members[0].Addr)

	n.restartWith(s)
	external.awaitAccepts(hosted.login())
}

func TestReplaceAfterRemovesNobodyForAMemberWithOtherTokens(t *testing.T) {
	t.Parallel()
	jwt := newJWT(t)
	etcd := clusterWithTokens(t, 2, jwt)
	rig.EnableAuth(t, cheapLogins{etcd.Client()}, rootPassword, writerUser)
	s := endpoints(etcd.Members...).asRoot()
	dead, heir := startNode(t, "dead", s.withTokens(jwt)), startNode(t, "heir", s)
	dead.WaitReady()
	dead.promote("")
	root := rootClient(t, etcd.Members[0].Addr)
	seats := members(t, root)
	eventually(t, "the voter to be marked", func() bool { return get(t, root, fmt.Sprintf("%s%x", hostedPrefix, seats["dead"])) != "" })
	dead.Kill()

	heir.reload(s.replacingAfter("1s"))
	heir.awaitLog(needsJWT)
	require.Equal(t, seats, members(t, root))
	heir.reload(s.replacingAfter("1s").withTokens(jwt))
	awaitVoters(t, root, "m0", "m1", "heir")
}

func TestAnEmbeddedMemberSignsJWTsAndGivesAnEtcdThatJoinsNoGuessableToken(t *testing.T) {
	t.Parallel()
	jwt, clientAddr := newJWT(t), rig.Addr(t)
	// A path this long puts the member's socket in a temporary directory.
	dir, peerAddr := filepath.Join(t.TempDir(), strings.Repeat("d", 100)), rig.Addr(t)
	embedded := func(options string) rig.ProxyOptions {
		return rig.ProxyOptions{
			Env:     []string{"TOKENS=" + jwt},
			Cluster: fmt.Sprintf("embedded {\ndata_dir %s\nclient_url %s\npeer_url %s\nauth_token %s\n}%s", dir, clientAddr, peerAddr, options, asRoot),
		}
	}
	proxy := rig.StartProxy(t, embedded("{env.TOKENS}"))
	rig.EnableAuth(t, cheapLogins{rig.Client(t, clientAddr)}, rootPassword, writerUser)
	through := portAt(t, proxy.Addr)
	token := through.login()
	require.Equal(t, 2, strings.Count(token, "."), "a JWT has three parts")
	proxy.Restart()
	through.awaitAccepts(token)

	for options, cause := range map[string]string{
		"jwt,sign-method=ES256":                     "priv-key is missing",
		"jwt,sign-method=ES256,priv-key=absent.pem": "absent.pem: no such file",
		"{env.UNSET}":                               "auth_token",
	} {
		require.ErrorContains(t, proxy.Reconfigure(embedded(options)), cause)
	}

	t.Log("an etcd with simple tokens joins")
	joiner := rig.NewCluster(t, 1, rig.EtcdOptions{Flags: []string{"--auth-token=simple"}}).Members[0]
	root := rootClient(t, clientAddr)
	_, err := root.MemberAdd(t.Context(), []string{"http://" + joiner.PeerAddr})
	require.NoError(t, err)
	joiner.Flags = []string{"--initial-cluster-state=existing", fmt.Sprintf("--initial-cluster=default=http://%s,m0=http://%s", peerAddr, joiner.PeerAddr)}
	joiner.Start()
	hosted, external := portAt(t, clientAddr), portAt(t, joiner.Addr)
	hosted.awaitAccepts(hosted.login())
	external.requireNoGuessWorks(external.login(), joiner.Addr)
}

func rootClient(t *testing.T, addr string) *clientv3.Client {
	t.Helper()
	return rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, Username: "root", Password: rootPassword})
}

func TestHostedMembersChangeTheirTokensOneAtATime(t *testing.T) {
	t.Parallel()
	f := startFleet(t, 3, setup{}.asRoot())
	putEventually(t, f.nodes[0].client, "kept", "value")
	rig.EnableAuth(t, cheapLogins{rig.Client(t, f.nodes[0].clientAddr)}, rootPassword, writerUser)
	jwt := newJWT(t)
	for _, n := range f.nodes {
		n.restartWith(f.withTokens(jwt))
		changed := portAt(t, n.clientAddr)
		changed.requireNoGuessWorks(changed.login(), f.nodes[0].clientAddr, f.nodes[1].clientAddr, f.nodes[2].clientAddr)
	}
	token := portAt(t, f.nodes[0].clientAddr).login()
	require.Equal(t, 2, strings.Count(token, "."), "a JWT has three parts")
	for _, n := range f.nodes {
		portAt(t, n.clientAddr).awaitAccepts(token)
		n.awaitRole("voter")
	}
	require.Equal(t, "value", get(t, rootClient(t, f.nodes[2].Addr), "kept"))
}
