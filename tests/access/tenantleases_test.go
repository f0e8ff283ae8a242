package access

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const bluePrefix, greenPrefix = "/tenants/blue/", "/tenants/green/"

// enableTenantsAuth adds the users of the tenants recipe.
func enableTenantsAuth(t *testing.T, etcd *rig.Etcd) {
	t.Helper()
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser,
		rig.NewUser("blue", password("blue"), rig.ReadWrite(bluePrefix)), rig.NewUser("green", password("green"), rig.ReadWrite(greenPrefix)))
}

// A tenantsProxy has a site for each of two tenants. Its own site has no namespace.
type tenantsProxy struct {
	*rig.Proxy
	blue, green string
}

func startTenantsProxy(t *testing.T, options rig.ProxyOptions) tenantsProxy {
	t.Helper()
	blue, green := options.AddSite(t, "namespace "+bluePrefix), options.AddSite(t, "namespace "+greenPrefix)
	return tenantsProxy{rig.StartProxy(t, options), blue, green}
}

// callsThatTake returns each request that takes a lease. None of them changes a key if the lease is
// missing. The keys have the prefix, and "absent" is not one of them.
func callsThatTake(lease int64, prefix string) []proto.Message {
	key := []byte(prefix + "absent")
	put := &pb.PutRequest{Key: key, Lease: lease}
	putting := []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: put}}}
	nested := []*pb.RequestOp{{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Success: putting}}}}
	never := []*pb.Compare{{Key: key, Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{Version: 9}}}
	// An absent key has the revision 0, so etcd takes this for a leader.
	leader, deposed := &v3electionpb.LeaderKey{Key: key, Lease: lease}, &v3electionpb.LeaderKey{Key: key, Lease: lease, Rev: 1}
	return []proto.Message{
		&pb.LeaseKeepAliveRequest{ID: lease}, &pb.LeaseTimeToLiveRequest{ID: lease}, &pb.LeaseTimeToLiveRequest{ID: lease, Keys: true},
		put, &pb.PutRequest{Lease: lease}, &pb.PutRequest{Key: key, Lease: lease, IgnoreLease: true},
		&pb.TxnRequest{Success: putting}, &pb.TxnRequest{Failure: putting}, &pb.TxnRequest{Compare: never, Failure: nested},
		&v3lockpb.LockRequest{Name: key, Lease: lease}, &v3electionpb.CampaignRequest{Name: key, Lease: lease},
		&v3electionpb.ProclaimRequest{Leader: leader}, &v3electionpb.ProclaimRequest{Leader: deposed}, &v3electionpb.ResignRequest{Leader: leader},
		&pb.LeaseRevokeRequest{ID: lease},
	}
}

func TestAnotherNamespacesLeaseIsOneThatDoesNotExist(t *testing.T) {
	t.Parallel()
	for name, roles := range map[string]bool{"auth off": false, "the recipe's roles": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const missing = 0x1234567812345678
			ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
			options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}}
			clientOf := func(addr, _ string) *clientv3.Client { return rig.Client(t, addr) }
			var headers []string
			if roles {
				enableTenantsAuth(t, etcd)
				options.Cluster, clientOf = credential("mirror"), func(addr, user string) *clientv3.Client { return clientAs(t, addr, user) }
				headers = []string{"Authorization", login(t, rig.Conn(t, etcd.Addr), "green")}
			}
			first, second, root := startTenantsProxy(t, options), startTenantsProxy(t, options), clientOf(etcd.Addr, "root")
			blue := clientOf(first.blue, "blue")
			bare, used := grant(t, blue), grant(t, blue)
			revision := rig.Put(t, blue, "key", "", clientv3.WithLease(used))
			timeToLive := func(id clientv3.LeaseID) int64 {
				lease, err := root.TimeToLive(ctx, id)
				require.NoError(t, err)
				return lease.TTL
			}
			// From then on, a renewal would show.
			rig.Eventually(t, "the countdowns to move", func() bool { return timeToLive(used) < 597 })

			requireMissing := func(addr string) {
				t.Helper()
				left := timeToLive(used)
				for protocol, routes := range map[string][2]route{
					"gRPC": {overGRPC(clientOf(addr, "green").ActiveConnection()), overGRPC(clientOf(etcd.Addr, "green").ActiveConnection())},
					"JSON": {overJSON(httpClient(t), addr, headers...), overJSON(httpClient(t), etcd.Addr, headers...)},
				} {
					for _, id := range []int64{int64(bare), int64(used)} {
						for i, req := range callsThatTake(id, "") {
							want := outcomes(ctx, routes[1], methodFor(req), callsThatTake(missing, greenPrefix)[i])
							for j := range want {
								want[j] = strings.ReplaceAll(want[j], fmt.Sprint(missing), fmt.Sprint(id))
							}
							require.Equal(t, want, outcomes(ctx, routes[0], methodFor(req), req), "%s over %s: {%v}", methodFor(req).Name(), protocol, req)
						}
					}
				}
				require.Empty(t, leasesOf(ctx, t, clientOf(addr, "green")))
				for _, id := range []clientv3.LeaseID{bare, used} {
					require.Positive(t, timeToLive(id), "it was revoked")
					require.LessOrEqual(t, timeToLive(id), left, "it was renewed")
				}
				require.Empty(t, summary(historyAfter(t, root, revision)))
				revision++
			}
			requireMissing(first.green)
			requireMissing(second.green)
			first.Restart()
			first.WaitReady()
			requireMissing(first.green)

			for _, owner := range []*clientv3.Client{clientOf(first.blue, "blue"), clientOf(second.blue, "blue"), clientOf(second.Addr, "root")} {
				require.ElementsMatch(t, []clientv3.LeaseID{bare, used}, leasesOf(ctx, t, owner))
				requireLeaseWorks(t, owner, used)
			}
			rig.Must(t)(clientOf(second.blue, "blue").Revoke(ctx, used))
			rig.Must(t)(clientOf(second.Addr, "root").Revoke(ctx, bare))
			require.Empty(t, leasesOf(ctx, t, root))
		})
	}
}

// requireLeaseWorks makes each call that takes a lease, but for a revoke, and leaves no key.
func requireLeaseWorks(t *testing.T, c *clientv3.Client, id clientv3.LeaseID) {
	t.Helper()
	ctx, locks, elections := rig.Bounded(t), v3lockpb.NewLockClient(c.ActiveConnection()), v3electionpb.NewElectionClient(c.ActiveConnection())
	rig.Must(t)(c.KeepAliveOnce(ctx, id))
	rig.Put(t, c, "works", "", clientv3.WithLease(id))
	rig.Must(t)(c.Txn(ctx).Then(clientv3.OpPut("works", "", clientv3.WithLease(id))).Commit())
	lease, err := c.TimeToLive(ctx, id, clientv3.WithAttachedKeys())
	require.NoError(t, err)
	require.Contains(t, lease.Keys, []byte("works"))
	require.Contains(t, leasesOf(ctx, t, c), id)
	rig.Must(t)(c.Delete(ctx, "works"))

	held, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: []byte("lock"), Lease: int64(id)})
	require.NoError(t, err)
	rig.Must(t)(locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key}))
	won, err := elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte("vote"), Lease: int64(id)})
	require.NoError(t, err)
	rig.Must(t)(elections.Proclaim(ctx, &v3electionpb.ProclaimRequest{Leader: won.Leader}))
	rig.Must(t)(elections.Resign(ctx, &v3electionpb.ResignRequest{Leader: won.Leader}))
}

func TestOneKeepAliveStreamAnswersOwnAndForeignLeasesInOrder(t *testing.T) {
	t.Parallel()
	p := startTenantsProxy(t, rig.ProxyOptions{Endpoints: []string{rig.StartQuickEtcd(t).Addr}})
	blue := rig.Client(t, p.blue)
	own := int64(grant(t, rig.Client(t, p.green)))
	ids := slices.Repeat([]int64{own, int64(grant(t, blue)), int64(grant(t, blue)), 77}, 50)
	stream, err := pb.NewLeaseClient(rig.Conn(t, p.green)).LeaseKeepAlive(rig.Bounded(t))
	require.NoError(t, err)
	for _, id := range ids {
		require.NoError(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: id}))
	}
	require.NoError(t, stream.CloseSend())
	for _, id := range ids {
		resp, err := stream.Recv()
		require.NoError(t, err)
		require.Equal(t, id, resp.ID)
		require.Equal(t, id == own, resp.TTL > 0)
	}
}

func TestATenantCannotGrantALeaseInAnothersNamespace(t *testing.T) {
	t.Parallel()
	ctx, p := rig.Bounded(t), startTenantsProxy(t, rig.ProxyOptions{Endpoints: []string{rig.StartQuickEtcd(t).Addr}})
	blue, green := rig.Client(t, p.blue), pb.NewLeaseClient(rig.Conn(t, p.green))
	live, ended := grant(t, blue), grant(t, blue)
	rig.Must(t)(blue.Revoke(ctx, ended))
	for _, id := range []clientv3.LeaseID{live, ended} {
		_, err := green.LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: int64(id), TTL: 600})
		require.Error(t, err)
	}
	require.Equal(t, []clientv3.LeaseID{live}, leasesOf(ctx, t, rig.Client(t, p.Addr)))
	rig.Must(t)(pb.NewLeaseClient(blue.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: int64(ended), TTL: 600}))
}

func TestReleasedLeasesAndThoseOfNoNamespaceWorkInOne(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	p := startTenantsProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Binary: rig.Binary(t, "released"), GoServer: true})
	leases := []clientv3.LeaseID{grant(t, rig.Client(t, p.blue))}
	p.Upgrade()
	p.WaitReady()
	blue, green := rig.Client(t, p.blue), rig.Client(t, p.green)
	leases = append(leases, grant(t, etcd.Client()), grant(t, rig.Client(t, p.Addr)))
	for _, id := range []int64{1, 77, -5, 1 << 32, 1<<63 - 1, 0x1234567812345678, time.Date(2026, 1, 1, 0, 0, 0, 1, time.UTC).UnixNano()} {
		rig.Must(t)(pb.NewLeaseClient(blue.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: id, TTL: 600}))
		leases = append(leases, clientv3.LeaseID(id))
	}
	for _, id := range leases {
		requireLeaseWorks(t, blue, id)
		// Only its keys tell whose such a lease is.
		rig.Put(t, blue, "key", "", clientv3.WithLease(id))
		require.NotContains(t, leasesOf(ctx, t, green), id)
		_, err := green.Revoke(ctx, id)
		require.Equal(t, codes.PermissionDenied, status.Code(err), err)
		rig.Must(t)(blue.Revoke(ctx, id))
	}
	require.Empty(t, keys(t, etcd.Client()))
}

func TestATenantListsItsOwnOfManyLeasesInAFewCalls(t *testing.T) {
	t.Parallel()
	const leases, fewCalls = 50_000, 50
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	p := startTenantsProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	admin, blue, green := etcd.Client(), rig.Client(t, p.blue), rig.Client(t, p.green)
	var grants errgroup.Group
	grants.SetLimit(200)
	for i := range leases {
		grants.Go(func() error {
			// One in fifty has a key, and half of those are from before there was a proxy.
			granter := green
			if i%100 == 0 {
				granter = admin
			}
			lease, err := granter.Grant(ctx, 600)
			if err == nil && i%50 == 0 {
				_, err = admin.Put(ctx, fmt.Sprint(greenPrefix, i), "", clientv3.WithLease(lease.ID))
			}
			return err
		})
	}
	require.NoError(t, grants.Wait())
	own := []clientv3.LeaseID{grant(t, blue), grant(t, blue), grant(t, admin)}
	rig.Put(t, blue, "new", "", clientv3.WithLease(own[1]))
	rig.Put(t, blue, "old", "", clientv3.WithLease(own[2]))

	requireOwn := func(c *clientv3.Client) {
		t.Helper()
		before := etcd.Metric("grpc_server_started_total")
		listed := leasesOf(ctx, t, c)
		require.Equal(t, len(own), len(listed))
		require.ElementsMatch(t, own, listed)
		require.Less(t, etcd.Metric("grpc_server_started_total")-before, float64(fewCalls))
	}
	requireOwn(blue)

	enableTenantsAuth(t, etcd)
	p.Change(func(o *rig.ProxyOptions) { o.Cluster = credential("mirror") })
	p.WaitReady()
	requireOwn(clientAs(t, p.blue, "blue"))
	require.Equal(t, leases, len(leasesOf(ctx, t, clientAs(t, p.green, "green"))))
	if !listsLeasesToAnyone(t, etcd) {
		_, err := blue.Leases(ctx)
		require.ErrorIs(t, err, rpctypes.ErrUserEmpty)
		_, err = clientAs(t, p.blue, "green").Leases(ctx)
		require.ErrorIs(t, err, rpctypes.ErrPermissionDenied)
	}
}

// listsLeasesToAnyone is true of the older releases of etcd.
func listsLeasesToAnyone(t *testing.T, etcd *rig.Etcd) bool {
	_, err := etcd.Client().Leases(rig.Bounded(t))
	return err == nil
}
