package access

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A tenancy is an etcd with auth on, whose users tenant-a and tenant-b may each write their own
// prefix, behind a proxy that knows its clients by certificates from another authority.
type tenancy struct {
	t *testing.T
	// inner is the authority that etcd trusts, and outer the one that the proxy does.
	inner, outer *rig.Authority
	server       rig.KeyPair
	etcd         *rig.Etcd
	root         *clientv3.Client
	proxy        *rig.Proxy
	addr         string
}

// identityKinds give the identity blocks that make each tenant its own user.
var identityKinds = map[string]func(*tenancy) string{
	"issuer":   func(n *tenancy) string { return n.byIssuer("tenant-*") },
	"password": func(*tenancy) string { return byPassword("tenant-a", "tenant-a") + byPassword("tenant-b", "tenant-b") },
}

func (n *tenancy) byIssuer(names string) string {
	return fmt.Sprintf("identity %s {\nissuer %s %s\n}\n", names, n.inner.File, n.inner.KeyFile)
}

func byPassword(names, user string) string {
	return fmt.Sprintf("identity %s {\n%s}\n", names, credential(user))
}

func startTenancy(t *testing.T, identities func(*tenancy) string, etcdFlags ...string) *tenancy {
	t.Helper()
	n := &tenancy{t: t, inner: rig.NewAuthority(t), outer: rig.NewAuthority(t), addr: rig.Addr(t)}
	n.server = n.outer.Issue("proxy")
	n.etcd = rig.Cluster(t, 1, rig.EtcdOptions{
		ClientTLS: n.inner.Trusting(n.inner.Issue("root")),
		Flags:     append(append(rig.QuickFlags(), serverFlags(n.inner)...), etcdFlags...),
	}).Members[0]
	n.root = n.etcd.Client()
	for _, tenant := range []string{"tenant-a", "tenant-b"} {
		addUser(t, n.root, tenant, rig.ReadWrite(tenant+"/"))
	}
	rig.EnableAuth(t, n.root, password("root"), mirrorUser)
	n.proxy = rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{n.etcd.Addr},
		Cluster:   tlsBlock(n.inner.File, n.inner.Issue("root"), "") + "leases strict",
		Global:    "servers {\nprotocols h1 h2 h2c\nstrict_sni_host insecure_off\n}",
		Sites:     n.site("verify_if_given", identities(n)),
	})
	return n
}

func (n *tenancy) site(mode, handler string) string {
	return fmt.Sprintf("https://:%s {\ntls %s %s {\nclient_auth {\nmode %s\ntrust_pool file %s\n}\n}\netcd_proxy {\n%s\n}\n}\n",
		rig.Port(n.addr), n.server.Cert, n.server.Key, mode, n.outer.File, handler)
}

func (n *tenancy) reload(mode, handler string) error {
	options := n.proxy.Options
	options.Sites = n.site(mode, handler)
	return n.proxy.Reconfigure(options)
}

func (n *tenancy) tlsAs(name string) *tls.Config { return n.outer.Trusting(n.outer.Issue(name)) }

func (n *tenancy) conn(name string) *grpc.ClientConn { return secureConn(n.t, n.addr, n.tlsAs(name)) }

func (n *tenancy) client(name string) *clientv3.Client {
	return rig.ClientWith(n.t, clientv3.Config{Endpoints: []string{n.addr}, TLS: n.tlsAs(name)})
}

func (n *tenancy) post(name, path, body string, headers ...string) string {
	n.t.Helper()
	transport := &http.Transport{TLSClientConfig: n.tlsAs(name)}
	defer transport.CloseIdleConnections()
	resp, err := request(rig.Bounded(n.t), &http.Client{Transport: transport}, http.MethodPost, "https://"+n.addr+path, strings.NewReader(body), headers...)
	require.NoError(n.t, err)
	defer resp.Body.Close()
	reply := make([]byte, 4096)
	size, err := io.ReadAtLeast(resp.Body, reply, 1)
	require.NoError(n.t, err)
	return string(reply[:size])
}

func renewVerdict(ctx context.Context, conn *grpc.ClientConn, lease clientv3.LeaseID) string {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewLeaseClient(conn).LeaseKeepAlive(ctx)
	if err == nil {
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease)}) // Recv has the reason.
		_, err = stream.Recv()
	}
	if err != nil {
		return err.Error()
	}
	return allowed
}

func TestTenantsKnownByCertificateKeepToTheirOwnKeys(t *testing.T) {
	t.Parallel()
	for kind, identities := range identityKinds {
		for _, reads := range []string{"upstream", "mirror"} {
			t.Run(kind+", reads "+reads, func(t *testing.T) {
				t.Parallel()
				ctx := rig.Bounded(t)
				n := startTenancy(t, func(n *tenancy) string { return identities(n) + "reads " + reads })
				a, ours, theirs := n.client("tenant-a"), n.conn("tenant-a"), n.conn("tenant-b")
				watch, lease := watching(t, a, "tenant-a/key"), grant(t, a)
				rig.Put(t, a, "tenant-a/key", "value", clientv3.WithLease(lease))
				require.Equal(t, []string{"PUT tenant-a/key=value"}, events(t, watch, 1))

				require.Equal(t, allowed, readVerdict(ctx, ours, "tenant-a/key", ""))
				require.Equal(t, allowed, renewVerdict(ctx, ours, lease))
				require.Equal(t, allowed, readVerdict(ctx, theirs, "tenant-b/key", ""))
				require.Equal(t, denied, readVerdict(ctx, theirs, "tenant-a/key", ""))
				require.Equal(t, denied, watchVerdict(ctx, theirs, "tenant-a/key", ""))
				_, err := pb.NewKVClient(theirs).Put(ctx, &pb.PutRequest{Key: []byte("tenant-a/key")})
				require.EqualError(t, err, denied)
				// Whether a renewal is checked depends on etcd's release.
				want := renewVerdict(ctx, secureConn(t, n.etcd.Addr, n.inner.Trusting(n.inner.Issue("tenant-b"))), lease)
				require.True(t, want == denied || rig.EtcdBefore(t, version.V3_7))
				require.Equal(t, want, renewVerdict(ctx, theirs, lease))

				// A token wins over the certificate.
				other := as(ctx, login(t, ours, "tenant-b"))
				require.Equal(t, denied, watchVerdict(other, ours, "tenant-a/key", ""))
				require.Equal(t, allowed, readVerdict(other, ours, "tenant-b/key", ""))

				const key = `"key":"dGVuYW50LWEva2V5"`
				require.Contains(t, n.post("tenant-a", "/v3/kv/range", "{"+key+"}"), `"count":"1"`)
				require.Contains(t, n.post("tenant-b", "/v3/kv/range", "{"+key+"}"), "permission denied")
				require.NotContains(t, n.post("tenant-a", "/v3/watch", `{"create_request":{`+key+"}}"), "canceled")
				require.Contains(t, n.post("tenant-b", "/v3/watch", `{"create_request":{`+key+"}}"), "permission denied")
				require.Contains(t, n.post("tenant-a", "/v3/lease/keepalive", fmt.Sprintf(`{"ID":"%d"}`, lease)), `"TTL":"600"`)
				require.Contains(t, n.post("tenant-a", "/v3/kv/range", "{"+key+"}", "Sec-Fetch-Site", "cross-site"), "another site's page")
				require.NotContains(t, n.proxy.Log(), password("tenant-a"))
			})
		}
	}
}

func TestLocksAndElectionsActAsTheIdentity(t *testing.T) {
	t.Parallel()
	for kind, identities := range identityKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			n := startTenancy(t, identities)
			session, err := concurrency.NewSession(n.client("tenant-a"), concurrency.WithContext(rig.Bounded(t)))
			require.NoError(t, err)
			defer session.Close()
			call := func(tenant, path, name string) string {
				return n.post(tenant, path, fmt.Sprintf(`{"name":%q,"lease":"%d"}`, name, session.Lease()))
			}
			const lock, election = "dGVuYW50LWEvbG9jaw==", "dGVuYW50LWEvdm90ZQ==" // tenant-a/lock and tenant-a/vote
			require.Contains(t, call("tenant-b", "/v3/lock/lock", lock), "permission denied")
			require.Contains(t, call("tenant-a", "/v3/lock/lock", lock), `"key"`)
			require.Contains(t, call("tenant-b", "/v3/election/campaign", election), "permission denied")
			require.Contains(t, call("tenant-a", "/v3/election/campaign", election), `"leader"`)
			require.Contains(t, call("tenant-a", "/v3/election/observe", election), `"kv"`)
			require.NotContains(t, call("tenant-b", "/v3/election/leader", election), `"kv"`)
		})
	}
}

func TestOnlyAListedAndVerifiedNameIsAnIdentity(t *testing.T) {
	t.Parallel()
	ctx := rig.Bounded(t)
	n := startTenancy(t, func(n *tenancy) string { return n.byIssuer("tenant-* r*") + byPassword("ro*t", "root") })
	requireAnonymous := func(conn *grpc.ClientConn, why string) {
		t.Helper()
		require.Equal(t, anonymous, readVerdict(ctx, conn, "tenant-a/key", ""), why)
		require.Equal(t, anonymous, watchVerdict(ctx, conn, "tenant-a/key", ""), why)
	}
	require.Equal(t, allowed, readVerdict(ctx, n.conn("tenant-a"), "tenant-a/key", ""))
	for _, name := range []string{"mirror", "root", "", "Tenant-a", "my-tenant-a"} {
		requireAnonymous(n.conn(name), name)
	}
	requireAnonymous(secureConn(t, n.addr, n.outer.Trusting()), "no certificate")
	require.Equal(t, denied, readVerdict(ctx, n.conn("tenant-unknown-to-etcd"), "tenant-a/key", ""))

	require.NoError(t, n.reload("require", n.byIssuer("*")))
	requireAnonymous(n.conn("tenant-a"), "a certificate that Caddy did not verify")

	require.NoError(t, n.reload("require_and_verify", n.byIssuer("* root")))
	require.Equal(t, allowed, readVerdict(ctx, n.conn("root"), "anything", ""))
}

func TestAnIdentityOutlivesItsTokens(t *testing.T) {
	t.Parallel()
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			ctx := rig.Bounded(t)
			n := startTenancy(t, identityKinds["password"], flags(t, 2)...)
			conn := n.conn("tenant-a")
			kv, lease := pb.NewKVClient(conn), int64(grant(t, n.client("tenant-a")))
			keepAlives, err := pb.NewLeaseClient(conn).LeaseKeepAlive(ctx)
			require.NoError(t, err)
			stream, err := pb.NewWatchClient(conn).Watch(ctx)
			require.NoError(t, err)
			calls := []func(){
				func() { rig.Must(t)(kv.Put(ctx, &pb.PutRequest{Key: []byte("tenant-a/key"), Lease: lease})) },
				func() {
					require.NoError(t, keepAlives.Send(&pb.LeaseKeepAliveRequest{ID: lease}))
					rig.Must(t)(keepAlives.Recv())
				},
				func() {
					require.NotContains(t, longStream{t, stream}.verdicts([][2]string{{fmt.Sprint("tenant-a/", time.Now()), ""}})[0], ": -1")
				},
			}
			elections := v3electionpb.NewElectionClient(conn)
			rig.Must(t)(elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte("tenant-a/vote"), Lease: lease}))
			calls = append(calls, func() {
				leaders, err := elections.Observe(ctx, &v3electionpb.LeaderRequest{Name: []byte("tenant-a/vote")})
				require.NoError(t, err)
				rig.Must(t)(leaders.Recv())
			})
			if !rig.EtcdBefore(t, version.V3_7) {
				calls = append(calls, func() {
					pages, err := kv.RangeStream(ctx, &pb.RangeRequest{Key: []byte("tenant-a/key")})
					require.NoError(t, err)
					rig.Must(t)(pages.Recv())
				})
			}
			// Each kind of call is the first to meet a token that has been voided. Setting a password does
			// that to both kinds.
			for _, call := range calls {
				call()
				rig.Must(t)(n.root.UserChangePassword(ctx, "tenant-a", password("tenant-a")))
				call()
			}
			time.Sleep(4 * time.Second)
			for _, call := range calls {
				call()
			}
		})
	}
}

func TestLoginsAndConnectionsAreShared(t *testing.T) {
	t.Parallel()
	for kind, identities := range identityKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			n := startTenancy(t, identities)
			rig.Put(t, n.client("tenant-a"), "tenant-a/first", "")
			files := n.etcd.Metric("process_open_fds")
			for range 30 {
				rig.Put(t, n.client("tenant-a"), "tenant-a/key", "")
			}
			require.NoError(t, n.reload("verify_if_given", identities(n)))
			rig.Put(t, n.client("tenant-a"), "tenant-a/key", "")
			require.Less(t, n.etcd.Metric("process_open_fds"), files+5)
			require.LessOrEqual(t, n.etcd.Metric(`grpc_server_handled_total{grpc_method="Authenticate"}`), 1.0)
		})
	}
}

// It is not parallel, as thousands of connections keep both cores busy.
func TestConnectionsForNamesAreBounded(t *testing.T) {
	const names, most, slack = 4300, 4096, 64
	n := startTenancy(t, identityKinds["issuer"])
	// An etcd that is short of CPU is too slow for a new connection, and a client then asks again.
	ask := func(conn *grpc.ClientConn) (verdict string) {
		for range 10 {
			if verdict = readVerdict(rig.Bounded(t), conn, "tenant-a/key", ""); !strings.Contains(verdict, "Unavailable") {
				break
			}
			time.Sleep(time.Second)
		}
		return verdict
	}
	before := n.etcd.Metric("process_open_fds")
	conns := make([]*grpc.ClientConn, names)
	for i := range conns {
		conns[i] = n.conn(fmt.Sprint("tenant-", i))
	}
	var callers errgroup.Group
	callers.SetLimit(50)
	for _, conn := range conns {
		callers.Go(func() error {
			if verdict := ask(conn); verdict != denied {
				return errors.New(verdict)
			}
			return nil
		})
	}
	require.NoError(t, callers.Wait())
	require.Less(t, n.etcd.Metric("process_open_fds"), before+most+slack)
	require.Equal(t, allowed, ask(n.conn("tenant-a")))

	// Each is probed again only if a call on it goes unanswered.
	reads := func() float64 { return n.etcd.Metric(`grpc_server_started_total{grpc_method="Range"}`) }
	quietFrom := reads()
	time.Sleep(3 * time.Second)
	require.Less(t, reads()-quietFrom, float64(most/10))
}

func TestAnIdentityOutlastsARestartOfEtcd(t *testing.T) {
	t.Parallel()
	for kind, identities := range identityKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			n := startTenancy(t, identities)
			a := n.client("tenant-a")
			watch := watching(t, a, "tenant-a/key")
			rig.Put(t, a, "tenant-a/key", "before")
			n.etcd.Restart()
			n.etcd.WaitReady()
			rig.Eventually(t, "a read to be served", func() bool { return readVerdict(rig.Bounded(t), n.conn("tenant-a"), "tenant-a/key", "") == allowed })
			rig.Put(t, a, "tenant-a/key", "after")
			require.Equal(t, []string{"PUT tenant-a/key=before", "PUT tenant-a/key=after"}, events(t, watch, 2))
		})
	}
}

func TestAChangeToAnIdentityEndsOnlyItsStreams(t *testing.T) {
	t.Parallel()
	ctx := rig.Bounded(t)
	n := startTenancy(t, func(n *tenancy) string { return n.byIssuer("tenant-*") + byPassword("legacy", "tenant-a") })
	open := func(ctx context.Context, name string) longStream {
		stream, err := pb.NewWatchClient(n.conn(name)).Watch(ctx)
		require.NoError(t, err)
		s := longStream{t, stream}
		require.NotContains(t, s.verdicts([][2]string{{"tenant-a/key", ""}})[0], ": -1")
		return s
	}
	requireEnded := func(s longStream) {
		var err error
		for err == nil {
			_, err = s.Recv()
		}
		require.Equal(t, codes.Unavailable, status.Code(err))
	}
	byName, legacy, byToken := open(ctx, "tenant-a"), open(ctx, "legacy"), open(as(ctx, login(t, n.conn("legacy"), "tenant-a")), "legacy")

	require.NoError(t, n.reload("verify_if_given", byPassword("legacy", "tenant-b")+n.byIssuer("tenant-*")+n.byIssuer("other-*")))
	requireEnded(legacy)
	require.NotContains(t, byName.verdicts([][2]string{{"tenant-a/more", ""}})[0], ": -1")

	require.NoError(t, n.reload("verify_if_given", n.byIssuer("tenant-*")+byPassword("tenant-a", "tenant-b")))
	requireEnded(byName)
	require.NoError(t, n.reload("verify_if_given", ""))
	require.NotContains(t, byToken.verdicts([][2]string{{"tenant-a/more", ""}})[0], ": -1")
}

func TestAWrongIdentityIsNamed(t *testing.T) {
	t.Parallel()
	ctx := rig.Bounded(t)
	n := startTenancy(t, func(n *tenancy) string {
		return fmt.Sprintf("identity tenant-a {\nusername tenant-a\npassword wrong\n}\nidentity tenant-b {\nissuer %s %s\n}", n.outer.File, n.outer.KeyFile)
	})
	require.Contains(t, readVerdict(ctx, n.conn("tenant-a"), "tenant-a/key", ""), "authentication failed")
	require.Equal(t, denied, renewVerdict(ctx, n.conn("tenant-a"), 1))
	require.Contains(t, n.proxy.Log(), "etcd refused the password of an identity")
	require.Contains(t, readVerdict(ctx, n.conn("tenant-b"), "tenant-b/key", ""), "Unavailable")
	require.Contains(t, n.proxy.Log(), "etcd must trust its issuer")
	require.True(t, n.proxy.Ready())
	require.NotEmpty(t, login(t, n.conn("tenant-a"), "tenant-a"))

	public := n.proxy.Options
	public.Sites = strings.Replace(public.Sites, "trust_pool file "+n.outer.File, "", 1)
	require.ErrorContains(t, n.proxy.Reconfigure(public), "no trust_pool")

	for handler, reason := range map[string]string{
		"identity {\nusername a\npassword b\n}":                              "at least one",
		"identity a":                                                         "username and password, or issuer",
		"identity a {\nusername a\n}":                                        "username and password, or issuer",
		"identity a {\nusername a\nissuer b c\n}":                            "either",
		"identity a {\nissuer b\n}":                                          "a certificate file and a key file",
		"identity a {\nissuer /missing.pem /missing.key\n}":                  "no such file",
		"identity a {\nissuer " + n.server.Cert + " " + n.server.Key + "\n}": "not a certificate authority",
		"identity a {\nusername a\npassword {env.UNSET}\n}":                  "password",
		byPassword("a, b", "a"):                                              "spaces only",
		byPassword("a b", "a") + byPassword("b", "b"):                        "given twice",
	} {
		require.ErrorContains(t, n.reload("verify_if_given", handler), reason, handler)
	}
}

func TestAnIssuerNeedsTLSToEtcd(t *testing.T) {
	t.Parallel()
	n := &tenancy{t: t, inner: rig.NewAuthority(t), outer: rig.NewAuthority(t), addr: rig.Addr(t)}
	n.server = n.outer.Issue("proxy")
	rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{rig.StartQuickEtcd(t).Addr}, Global: "servers {\nstrict_sni_host insecure_off\n}", Sites: n.site("require_and_verify", n.byIssuer("*")),
	})
	for _, verdict := range []string{readVerdict(rig.Bounded(t), n.conn("a"), "key", ""), watchVerdict(rig.Bounded(t), n.conn("a"), "key", ""), renewVerdict(rig.Bounded(t), n.conn("a"), 1)} {
		require.Contains(t, verdict, "needs TLS to etcd")
	}
}

func TestManyLoginsDoNotKeepAStreamEach(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	lease := grant(t, etcd.Client())
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "")
	conn := rig.Conn(t, proxy.Addr)
	const logins, standing = 600, 256
	streams := make([]pb.Lease_LeaseKeepAliveClient, logins)
	for i := range streams {
		var err error
		streams[i], err = pb.NewLeaseClient(conn).LeaseKeepAlive(as(ctx, login(t, conn, "root")))
		require.NoError(t, err)
	}
	for range 2 {
		began := time.Now()
		for _, stream := range streams {
			require.NoError(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease)}))
			resp, err := stream.Recv()
			require.NoError(t, err)
			require.Positive(t, resp.TTL)
		}
		rig.Eventually(t, "the streams to close", func() bool { return proxy.Metric("caddy_etcd_upstream_keepalive_streams") <= standing })
		require.Less(t, time.Since(began), 30*time.Second, "any stream closes by then")
	}
}
