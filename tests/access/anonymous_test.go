package access

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// anonymousVerdicts are etcd's own, for a caller whose certificate it is told to ignore.
func (n *tenancy) anonymousVerdicts(lease clientv3.LeaseID) map[string]string {
	ctx := metadata.AppendToOutgoingContext(rig.Bounded(n.t), "grpcgateway-accept", "*/*")
	conn := secureConn(n.t, n.etcd.Addr, n.inner.Trusting(n.inner.Issue("root")))
	verdicts := verdictsOnEachKindOfCall(ctx, conn, "tenant-a/key", lease)
	require.Equal(n.t, anonymous, verdicts["Range"])
	return verdicts
}

func TestALowerTiersCallersDoNotGetItsIdentity(t *testing.T) {
	t.Parallel()
	for kind, identities := range map[string]func(*tenancy) string{
		"issuer":   func(n *tenancy) string { return n.byIssuer("root") },
		"password": func(*tenancy) string { return byPassword("root", "root") },
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			ctx := rig.Bounded(t)
			n := startTenancy(t, func(n *tenancy) string { return identities(n) + "reads mirror" })
			lease := grant(t, n.root)
			// The lower tier has no password, so it is ready only if its own calls do get the identity.
			options := rig.ProxyOptions{Endpoints: []string{n.addr}, Cluster: tlsBlock(n.outer.File, n.outer.Issue("root"), "")}
			mirror := options.AddSite(t, "reads mirror")
			want := n.anonymousVerdicts(lease)

			for _, addr := range []string{rig.StartProxy(t, options).Addr, mirror} {
				conn := rig.Conn(t, addr)
				require.Equal(t, want, verdictsOnEachKindOfCall(ctx, conn, "tenant-a/key", lease))
				basic := metadata.AppendToOutgoingContext(ctx, "authorization", "Basic dXNlcjpwYXNz")
				require.Equal(t, want, verdictsOnEachKindOfCall(basic, conn, "tenant-a/key", lease))
				_, reply := fetch(t, http.MethodPost, addr, "/v3/kv/range", `{"key":"YQ=="}`)
				require.Contains(t, reply, "user name is empty")

				tenant := as(ctx, login(t, conn, "tenant-a"))
				require.Equal(t, allowed, watchVerdict(tenant, conn, "tenant-a/key", ""))
				require.Equal(t, denied, watchVerdict(tenant, conn, "tenant-b/key", ""))
			}
		})
	}
}

func TestAnonymousCallersGetNothingFromAProxysNamelessCertificate(t *testing.T) {
	t.Parallel()
	n := startTenancy(t, identityKinds["password"])
	lease := grant(t, n.root)
	proxy := startProxy(t, "https://"+n.etcd.Addr, tlsBlock(n.inner.File, n.inner.Issue(""), "")+credential("mirror"), "")
	require.Equal(t, n.anonymousVerdicts(lease), verdictsOnEachKindOfCall(rig.Bounded(t), rig.Conn(t, proxy.Addr), "tenant-a/key", lease))
}

func TestAWildcardReachesNeitherTheProxysUserNorTheRootRole(t *testing.T) {
	t.Parallel()
	ctx := rig.Bounded(t)
	n := startTenancy(t, func(n *tenancy) string {
		return n.byIssuer("*") + n.byIssuer("named-admin") + "reads mirror\naudit all"
	})
	for _, user := range []string{"admin", "named-admin"} {
		addUser(t, n.root, user)
		rig.Must(t)(n.root.UserGrantRole(ctx, user, "root"))
	}
	addUser(t, n.root, "proxy", rig.Read(""))
	lease := grant(t, n.root)
	want := n.anonymousVerdicts(lease)

	// The proxy is not root, and so cannot look at other users.
	for user, cluster := range map[string]string{
		"proxy":  tlsBlock(n.inner.File, n.inner.Issue("proxy"), ""),
		"mirror": tlsBlock(n.inner.File, n.inner.Issue("no-user"), "") + credential("mirror"),
	} {
		n.proxy.Change(func(o *rig.ProxyOptions) { o.Cluster = cluster })
		n.proxy.WaitReady()
		for _, name := range []string{user, "admin"} {
			require.Equal(t, want, verdictsOnEachKindOfCall(ctx, n.conn(name), "tenant-a/key", lease), name)
			require.Contains(t, n.post(name, "/v3/kv/range", `{"key":"YQ=="}`), "user name is empty")
		}
		require.Equal(t, allowed, readVerdict(ctx, n.conn("tenant-a"), "tenant-a/key", ""))
		require.Equal(t, allowed, readVerdict(ctx, n.conn("named-admin"), "anything", ""))
	}
	require.Contains(t, n.proxy.Log(), "give identity the name in full")
	require.Contains(t, n.proxy.Log(), "cert:admin")
	require.NotContains(t, n.proxy.Log(), "user:admin")
	require.Contains(t, n.proxy.Log(), "user:tenant-a")

	conn := n.conn("tenant-b")
	listUsers := func() string { return verdictOf(pb.NewAuthClient(conn).UserList(ctx, &pb.AuthUserListRequest{})) }
	streams, endStreams := context.WithCancel(ctx)
	defer endStreams()
	keepAlives, err := pb.NewLeaseClient(conn).LeaseKeepAlive(streams)
	require.NoError(t, err)
	renew := func(id clientv3.LeaseID) string {
		_ = keepAlives.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) // Recv has the reason.
		return verdictOf(keepAlives.Recv())
	}
	require.Equal(t, allowed, renew(lease))
	require.Equal(t, denied, listUsers())

	rig.Must(t)(n.root.UserGrantRole(ctx, "tenant-b", "root"))
	require.Equal(t, want["UserList"], listUsers(), "what only root may do is never allowed, not even for a moment")
	require.Equal(t, anonymous, readVerdict(ctx, conn, "tenant-a/key", ""))
	if !rig.EtcdBefore(t, version.V3_7) {
		require.Equal(t, allowed, renew(lease), "a lease that it could renew without the role")
		require.Equal(t, anonymous, renew(grant(t, n.root)), "another, on a stream from before")
	}

	rig.Must(t)(n.root.UserRevokeRole(ctx, "tenant-b", "root"))
	rig.Eventually(t, "the tenant to be itself again", func() bool { return readVerdict(ctx, conn, "tenant-b/key", "") == allowed })
	rig.Must(t)(n.root.UserGrantRole(ctx, "tenant-b", "root"))
	rig.Eventually(t, "reads alone to show the role", func() bool { return readVerdict(ctx, conn, "tenant-b/key", "") == anonymous })
}

func TestAWildcardWorksBehindAnUpperTierWithANamespace(t *testing.T) {
	t.Parallel()
	ctx := rig.Bounded(t)
	n := startTenancy(t, func(n *tenancy) string { return n.byIssuer("root tenant-a tenant-b") + "namespace tenant-a/" })
	rig.Must(t)(n.root.UserGrantRole(ctx, "tenant-b", "root"))
	lower := &tenancy{t: t, inner: n.outer, outer: rig.NewAuthority(t), addr: rig.Addr(t)}
	lower.server = lower.outer.Issue("proxy")
	rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{n.addr},
		Cluster:   tlsBlock(n.outer.File, n.outer.Issue("root"), "") + "mirror_prefix k",
		Global:    "servers {\nstrict_sni_host insecure_off\n}",
		Sites:     lower.site("require_and_verify", lower.byIssuer("*")),
	})
	require.Equal(t, allowed, readVerdict(ctx, lower.conn("tenant-a"), "key", ""))
	require.Equal(t, anonymous, readVerdict(ctx, lower.conn("tenant-b"), "key", ""))
}
