package access

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// bounds are in order, and few, so that random ranges often touch and nest.
var bounds = []string{"\x00", "a", "a\x00", "aa", "ab", "b", "ba", "c", "d", "\xff"}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

func randomPermission(rng *rand.Rand) rig.Permission {
	first := rng.IntN(len(bounds) - 1)
	ends := []string{"", "\x00", pick(rng, bounds[first+1:]), pick(rng, bounds[first+1:])}
	return rig.Permission{Kind: clientv3.PermissionType(rng.IntN(3)), Key: bounds[first], End: pick(rng, ends)}
}

func TestVerdictsAreEtcdsForRandomUsersRolesAndRanges(t *testing.T) {
	t.Parallel()
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			ctx, rng := rig.Bounded(t), rand.New(rand.NewPCG(1, uint64(len(kind))))
			etcd := rig.StartQuickEtcd(t, flags(t, 600)...)
			admin := etcd.Client()
			roles, users := make([]string, 10), []string{"root", "mirror"}
			for i := range roles {
				roles[i] = fmt.Sprint("role", i)
				addRole(t, admin, roles[i], randomPermission(rng), randomPermission(rng))
			}
			for i := range 10 {
				user := fmt.Sprint("user", i)
				addUser(t, admin, user)
				for range rng.IntN(4) {
					rig.Must(t)(admin.UserGrantRole(ctx, user, pick(rng, roles)))
				}
				users = append(users, user)
			}
			rig.EnableAuth(t, admin, password("root"), mirrorUser)
			direct := rig.Conn(t, etcd.Addr)
			proxied := rig.Conn(t, startProxy(t, etcd.Addr, credential("mirror"), "reads mirror").Addr)

			// A JWT from before a change to the roles has a refusal of its own.
			callers := map[string]string{"nobody": "", "a wrong token": "wrong.1", "an old token": login(t, proxied, "user0")}
			addRole(t, clientAs(t, etcd.Addr, "root"), "late")
			names := append([]string{"nobody", "a wrong token", "an old token"}, users...)
			for _, user := range users {
				callers[user] = login(t, proxied, user)
			}

			seen := map[string]int{}
			for range 500 {
				name, key, end := pick(rng, names), pick(rng, append([]string{""}, bounds...)), pick(rng, append([]string{"", "", ""}, bounds...))
				ctx := as(ctx, callers[name])
				want := watchVerdict(ctx, direct, key, end)
				require.Equal(t, want, watchVerdict(ctx, proxied, key, end), "%s watches %q to %q", name, key, end)
				require.Equal(t, readVerdict(ctx, direct, key, end), readVerdict(ctx, proxied, key, end), "%s reads %q to %q", name, key, end)
				seen[want]++
			}
			for _, verdict := range []string{allowed, denied, anonymous, invalidToken} {
				require.Greater(t, seen[verdict], 10, "too few cases of %q", verdict)
			}
		})
	}
}

// A longStream is a watch stream on which ranges are asked for many at a time.
type longStream struct {
	t *testing.T
	pb.Watch_WatchClient
}

// verdicts has each range as key and end. A progress request stands between some, to show that no
// create is lost behind it.
func (s longStream) verdicts(ranges [][2]string) (all []string) {
	for i, r := range ranges {
		create := &pb.WatchCreateRequest{Key: []byte(r[0]), RangeEnd: []byte(r[1])}
		require.NoError(s.t, s.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
		if i%50 == 49 {
			require.NoError(s.t, s.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}))
		}
	}
	for len(all) < len(ranges) {
		resp, err := s.Recv()
		require.NoError(s.t, err)
		if r := ranges[len(all)]; resp.Created {
			all = append(all, fmt.Sprintf("%q to %q: %d %s", r[0], r[1], resp.WatchId, resp.CancelReason))
		}
	}
	return all
}

func TestVerdictsAreEtcdsOnLongStreamsWhileRolesChange(t *testing.T) {
	t.Parallel()
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			ctx, rng := rig.Bounded(t), rand.New(rand.NewPCG(2, uint64(len(kind))))
			word := func(most int) (w string) {
				for range 1 + rng.IntN(most) {
					w += pick(rng, []string{"a", "a", "b", "b", "c", "\x00", "\xff"})
				}
				return w
			}
			// Grants are short and ranges long, so that most ranges lie within a few grants that touch or overlap.
			someRange := func(most int) [2]string {
				key := word(most)
				return [2]string{key, pick(rng, []string{"", clientv3.GetPrefixRangeEnd(key), clientv3.GetPrefixRangeEnd(key), key[:len(key)-1] + word(2), word(most)})}
			}
			etcd := rig.StartQuickEtcd(t, flags(t, 600)...)
			users := []string{"ann", "bob", "cyd"}
			for _, user := range users {
				addUser(t, etcd.Client(), user)
			}
			rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
			proxy := startProxy(t, etcd.Addr, credential("mirror"), "")
			conns := []*grpc.ClientConn{rig.Conn(t, etcd.Addr), rig.Conn(t, proxy.Addr)}
			admins := []*clientv3.Client{clientAs(t, etcd.Addr, "root"), clientAs(t, proxy.Addr, "root")}

			var streams [][2]longStream
			granted, allowedCount := map[string][][2]string{}, 0
			for round := range 8 {
				// A change on etcd itself is known to the proxy only when its answers are old.
				onEtcd := round%4 == 3
				admin := admins[1]
				if onEtcd {
					admin = admins[0]
				}
				for _, user := range users {
					if len(granted[user]) > 3 {
						for _, r := range granted[user][:3] {
							_, _ = admin.RoleRevokePermission(ctx, user, r[0], r[1]) // It may have been granted twice.
						}
						granted[user] = granted[user][3:]
					}
					for added := 0; added < 4; {
						if r := someRange(2); !keyspace.Inverted([]byte(r[0]), []byte(r[1])) {
							rig.Must(t)(admin.RoleGrantPermission(ctx, user, r[0], r[1], clientv3.PermissionType(clientv3.PermRead)))
							granted[user], added = append(granted[user], r), added+1
						}
					}
				}
				if onEtcd {
					time.Sleep(time.Second)
				}

				var pair [2]longStream
				token := login(t, conns[0], users[round%len(users)])
				for i, conn := range conns {
					stream, err := pb.NewWatchClient(conn).Watch(as(ctx, token))
					require.NoError(t, err)
					pair[i] = longStream{t, stream}
				}
				streams = append(streams, pair)
				for _, pair := range streams {
					ranges := make([][2]string, 200)
					for i := range ranges {
						ranges[i] = someRange(5)
					}
					want := pair[0].verdicts(ranges)
					require.Equal(t, want, pair[1].verdicts(ranges), "round %d", round)
					allowedCount += len(slices.DeleteFunc(want, func(verdict string) bool { return strings.Contains(verdict, ": -1 ") }))
				}
			}
			require.Greater(t, allowedCount, 200, "too few ranges were allowed")
		})
	}
}

func TestOneCallersReadIsNotServedToAnother(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin := etcd.Client()
	rig.Put(t, admin, "a", "secret")
	addUser(t, admin, "alice", rig.Read("a"))
	addUser(t, admin, "bob", rig.Read("b"))
	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: credential("root")}
	mirror := options.AddSite(t, "reads mirror")
	for _, addr := range []string{rig.StartProxy(t, options).Addr, mirror} {
		conn := rig.Conn(t, addr)
		alice, bob := login(t, conn, "alice"), login(t, conn, "bob")
		require.Equal(t, allowed, readVerdict(as(ctx, alice), conn, "a", ""))
		require.Equal(t, denied, readVerdict(as(ctx, bob), conn, "a", ""))
		require.Equal(t, anonymous, readVerdict(ctx, conn, "a", ""))
		for _, value := range []string{alice, "Bearer " + alice} {
			ctx := metadata.AppendToOutgoingContext(ctx, "authorization", value)
			require.Equal(t, allowed, readVerdict(ctx, conn, "a", ""))
			require.Equal(t, allowed, watchVerdict(ctx, conn, "a", ""))
			require.Equal(t, denied, watchVerdict(ctx, conn, "b", ""))
		}
	}
}

// requireRefusedInTime fails if a request is allowed that began two seconds
// after the call. Timing by the start keeps a slow machine from failing it.
func requireRefusedInTime(ctx context.Context, t *testing.T, conn *grpc.ClientConn, refusal string) {
	t.Helper()
	deadline := time.Now().Add(2 * time.Second)
	rig.Eventually(t, "requests to be refused", func() bool {
		late := time.Now().After(deadline)
		watch, read := watchVerdict(ctx, conn, "a", ""), readVerdict(ctx, conn, "a", "")
		refused := watch == refusal && read == refusal
		require.True(t, refused || !late, "after two seconds, a watch is %q and a read is %q", watch, read)
		return refused
	})
}

func TestAuthChangesMadeOnEtcdTakeEffectWithinTwoSeconds(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "reads mirror")
	conn, admin := rig.Conn(t, proxy.Addr), etcd.Client()
	addUser(t, admin, "alice", rig.Read("a"))
	require.Equal(t, allowed, watchVerdict(ctx, conn, "a", ""))

	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	requireRefusedInTime(ctx, t, conn, anonymous)

	root, alice := clientAs(t, etcd.Addr, "root"), as(ctx, login(t, conn, "alice"))
	watch := watching(t, clientAs(t, proxy.Addr, "alice"), "a")
	rig.Put(t, root, "a", "1")
	require.Equal(t, []string{"PUT a=1"}, events(t, watch, 1))
	require.Equal(t, allowed, watchVerdict(alice, conn, "a", ""))

	rig.Must(t)(root.UserRevokeRole(ctx, "alice", "alice"))
	requireRefusedInTime(alice, t, conn, denied)

	rig.Must(t)(root.UserGrantRole(ctx, "alice", "alice"))
	require.Equal(t, allowed, watchVerdict(alice, conn, "a", ""), "a grant counts at once")

	rig.Must(t)(root.AuthDisable(ctx))
	require.Equal(t, allowed, watchVerdict(ctx, conn, "a", ""))
	proxy.WaitReady()
	require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))
}

func TestAuthChangesMadeThroughTheProxyTakeEffectAtOnce(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "reads mirror")
	conn, admin := rig.Conn(t, proxy.Addr), rig.Client(t, proxy.Addr)
	addUser(t, admin, "alice", rig.Read("a"))
	require.Equal(t, allowed, watchVerdict(ctx, conn, "a", ""))
	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	require.Equal(t, anonymous, watchVerdict(ctx, conn, "a", ""))

	root, alice := clientAs(t, proxy.Addr, "root"), as(ctx, login(t, conn, "alice"))
	require.Equal(t, allowed, watchVerdict(alice, conn, "a", ""))
	rig.Must(t)(root.UserRevokeRole(ctx, "alice", "alice"))
	require.Equal(t, denied, watchVerdict(alice, conn, "a", ""))
	require.Equal(t, denied, readVerdict(alice, conn, "a", ""))
}

func TestRolesApplyToKeysAsStoredUnderANamespace(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin := etcd.Client()
	addUser(t, admin, "tenant", rig.ReadWrite("/ns/"))
	addUser(t, admin, "outsider", rig.ReadWrite("a"))
	rig.EnableAuth(t, admin, password("root"), mirrorUser)
	conn := rig.Conn(t, startProxy(t, etcd.Addr, credential("mirror"), "namespace /ns/\nreads mirror").Addr)
	for user, want := range map[string]string{"tenant": allowed, "outsider": denied} {
		ctx := as(ctx, login(t, conn, user))
		for _, end := range []string{"", "b", "\x00"} {
			require.Equal(t, want, watchVerdict(ctx, conn, "a", end))
			require.Equal(t, want, readVerdict(ctx, conn, "a", end))
		}
	}
}

func TestAWatchWaitsWhileEtcdCannotBeAsked(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	proxy := startProxy(t, etcd.Addr, credential("root"), "")
	conn := rig.Conn(t, proxy.Addr)
	etcd.Kill()

	verdict := make(chan string, 1)
	go func() { verdict <- watchVerdict(ctx, conn, "a", "") }()
	rig.Eventually(t, "the stream to reach a proxy that knows of the fault", func() bool {
		return proxy.Metric("caddy_etcd_streams") == 1 && !proxy.Ready()
	})
	require.Empty(t, verdict)
	etcd.Start()
	require.Equal(t, anonymous, <-verdict)
}
