package access

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// startSecureEtcd starts a member that demands client certificates. Its Client
// has one that names root.
func startSecureEtcd(t *testing.T, ca *rig.Authority) *rig.Etcd {
	t.Helper()
	return rig.Cluster(t, 1, rig.EtcdOptions{
		ClientTLS: ca.Trusting(ca.Issue("root")),
		Flags:     append(rig.QuickFlags(), serverFlags(ca)...),
	}).Members[0]
}

func serverFlags(ca *rig.Authority) []string {
	server := ca.Issue("server")
	return []string{"--client-cert-auth", "--trusted-ca-file=" + ca.File, "--cert-file=" + server.Cert, "--key-file=" + server.Key}
}

func tlsBlock(ca string, pair rig.KeyPair, more string) string {
	return fmt.Sprintf("tls {\nca %s\ncert %s\nkey %s\n%s\n}\n", ca, pair.Cert, pair.Key, more)
}

func secureConn(t *testing.T, addr string, config *tls.Config) *grpc.ClientConn {
	return rig.Conn(t, addr, grpc.WithTransportCredentials(credentials.NewTLS(config)))
}

func TestAnAnonymousCallerDoesNotInheritTheCertificatesName(t *testing.T) {
	t.Parallel()
	ctx, ca := rig.Bounded(t), rig.NewAuthority(t)
	etcd := startSecureEtcd(t, ca)
	root := etcd.Client()
	addUser(t, root, "alice", rig.ReadWrite("a"))
	rig.EnableAuth(t, root, password("root"), mirrorUser)
	lease := int64(grant(t, root))
	// The mirror has no password: the name in its certificate is its credential.
	proxy := startProxy(t, "https://"+etcd.Addr, tlsBlock(ca.File, ca.Issue("root"), ""), "reads mirror")
	conn := rig.Conn(t, proxy.Addr)

	for _, md := range []metadata.MD{{}, {"authorization": {"Basic dXNlcjpwYXNz"}}, {"token": {""}}, {"authorization": {""}}} {
		ctx := metadata.NewOutgoingContext(ctx, md)
		refusals := []string{anonymous, invalidToken}
		require.Contains(t, refusals, readVerdict(ctx, conn, "a", ""), md)
		require.Contains(t, refusals, watchVerdict(ctx, conn, "a", ""), md)
		_, err := pb.NewKVClient(conn).Put(ctx, &pb.PutRequest{Key: []byte("a")})
		require.Error(t, err, md)
		_, err = pb.NewAuthClient(conn).UserList(ctx, &pb.AuthUserListRequest{})
		require.Error(t, err, md)
		_, err = v3lockpb.NewLockClient(conn).Lock(ctx, &v3lockpb.LockRequest{Name: []byte("a"), Lease: lease})
		require.Error(t, err, md)
		snapshot, err := pb.NewMaintenanceClient(conn).Snapshot(ctx, &pb.SnapshotRequest{})
		require.NoError(t, err)
		_, err = snapshot.Recv()
		require.Error(t, err, md)
	}
	code, reply := fetch(t, http.MethodPost, proxy.Addr, "/v3/kv/put", `{"key":"YQ=="}`)
	require.Equal(t, http.StatusBadRequest, code)
	require.Contains(t, reply, "user name is empty")
	require.Empty(t, keys(t, root))

	alice := as(ctx, login(t, conn, "alice"))
	require.Equal(t, allowed, watchVerdict(alice, conn, "a", ""))
	require.Equal(t, denied, watchVerdict(alice, conn, "b", ""))
	code, _ = proxy.GetSite("/version")
	require.Equal(t, http.StatusOK, code)
}

func TestRotatedFilesAreUsedWithNoReload(t *testing.T) {
	t.Parallel()
	old, next := rig.NewAuthority(t), rig.NewAuthority(t)
	etcd := startSecureEtcd(t, old)
	pair := old.Issue("proxy")
	proxy := startProxy(t, "https://"+etcd.Addr, tlsBlock(old.File, pair, "server_name etcd.test"), "")
	client := rig.Client(t, proxy.Addr)
	watch := watching(t, client, "a")
	rig.Put(t, client, "a", "1")

	etcd.Kill()
	etcd.Flags = serverFlags(next)
	etcd.Start()
	rig.Eventually(t, "the proxy to say that it distrusts etcd", func() bool {
		reason := proxy.Reason()
		return strings.Contains(reason, "unknown authority")
	})

	rotated := next.Issue("proxy")
	for from, to := range map[string]string{next.File: old.File, rotated.Cert: pair.Cert, rotated.Key: pair.Key} {
		content, err := os.ReadFile(from)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(to, content, 0o600))
	}
	proxy.WaitReady()
	rig.Put(t, client, "a", "2")
	require.Equal(t, []string{"PUT a=1", "PUT a=2"}, events(t, watch, 2))
	require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))
}

func TestCaddysClientAuthGuardsTheAPIAndNamesNobodyToEtcd(t *testing.T) {
	t.Parallel()
	ctx, ca, etcd, addr := rig.Bounded(t), rig.NewAuthority(t), rig.StartQuickEtcd(t), rig.Addr(t)
	server := ca.Issue("proxy")
	rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr}, Cluster: credential("mirror"),
		Sites: fmt.Sprintf("https://etcd.test:%s {\ntls %s %s {\nclient_auth {\nmode require_and_verify\ntrust_pool file %s\n}\n}\netcd_proxy\n}",
			rig.Port(addr), server.Cert, server.Key, ca.File),
	})
	named := func(pairs ...rig.KeyPair) *tls.Config {
		config := ca.Trusting(pairs...)
		config.ServerName = "etcd.test"
		return config
	}
	dial := func(pairs ...rig.KeyPair) *grpc.ClientConn {
		return rig.Conn(t, addr, grpc.WithTransportCredentials(credentials.NewTLS(named(pairs...))))
	}

	member := dial(ca.Issue("root"))
	require.Equal(t, allowed, watchVerdict(ctx, member, "a", ""))
	list, err := pb.NewClusterClient(member).MemberList(ctx, &pb.MemberListRequest{})
	require.NoError(t, err)
	require.Equal(t, []string{"https://etcd.test:" + rig.Port(addr)}, list.Members[0].ClientURLs)
	require.Contains(t, readVerdict(ctx, dial(), "a", ""), "Unavailable")
	require.Contains(t, readVerdict(ctx, dial(rig.NewAuthority(t).Issue("root")), "a", ""), "Unavailable")

	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	require.Equal(t, anonymous, readVerdict(ctx, member, "a", ""))
}

func TestClientAuthGuardsAnEndpointThatIsAnIPAddress(t *testing.T) {
	t.Parallel()
	ca, etcd, addr := rig.NewAuthority(t), rig.StartQuickEtcd(t), rig.Addr(t)
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	server := ca.Issue("proxy")
	rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr}, Cluster: credential("mirror"),
		Sites: fmt.Sprintf("https://:%s {\ntls %s %s {\nclient_auth {\nmode require_and_verify\ntrust_pool file %s\n}\n}\netcd_proxy\n}",
			rig.Port(addr), server.Cert, server.Key, ca.File),
		// A client sends no server name for an IP address, and Caddy would insist
		// on one under client_auth. Not insisting is safe only on a site with no
		// host, whose TLS policy covers every connection.
		Global: "servers {\nprotocols h1 h2 h2c\nstrict_sni_host insecure_off\n}",
	})
	require.Contains(t, readVerdict(rig.Bounded(t), secureConn(t, addr, ca.Trusting()), "a", ""), "Unavailable")
	client := rig.ClientWith(t, clientv3.Config{
		Endpoints: []string{"https://" + addr}, TLS: ca.Trusting(ca.Issue("client")), Username: "root", Password: password("root"),
	})
	watch := watching(t, client, "a")
	rig.Put(t, client, "a", "1")
	require.Equal(t, []string{"PUT a=1"}, events(t, watch, 1))
}
