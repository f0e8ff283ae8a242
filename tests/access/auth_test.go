package access

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// bounds are in order, and few, so that random ranges often touch and nest.
var bounds = []string{"\x00", "a", "a\x00", "aa", "ab", "b", "ba", "c", "d", "\xff"}

func pick[T any](rng *rand.Rand, from []T) T { return from[rng.IntN(len(from))] }

func randomPermission(rng *rand.Rand) permission {
	first := rng.IntN(len(bounds) - 1)
	ends := []string{"", "\x00", pick(rng, bounds[first+1:]), pick(rng, bounds[first+1:])}
	return permission{clientv3.PermissionType(rng.IntN(3)), bounds[first], pick(rng, ends)}
}

func TestVerdictsAreEtcdsForRandomUsersRolesAndRanges(t *testing.T) {
	t.Parallel()
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			ctx, rng := bounded(t), rand.New(rand.NewPCG(1, uint64(len(kind))))
			etcd := startEtcd(t, flags(t, 600)...)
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
					ok(t)(admin.UserGrantRole(ctx, user, pick(rng, roles)))
				}
				users = append(users, user)
			}
			enableAuth(t, admin)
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

func TestOneCallersReadIsNotServedToAnother(t *testing.T) {
	t.Parallel()
	ctx, etcd := bounded(t), startEtcd(t)
	admin := etcd.Client()
	put(t, admin, "a", "secret")
	addUser(t, admin, "alice", onPrefix(read, "a"))
	addUser(t, admin, "bob", onPrefix(read, "b"))
	enableAuth(t, admin)
	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: credential("root")}
	mirror := addSite(t, &options, "reads mirror")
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
	ctx, etcd := bounded(t), startEtcd(t)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "reads mirror")
	conn, admin := rig.Conn(t, proxy.Addr), etcd.Client()
	addUser(t, admin, "alice", onPrefix(read, "a"))
	require.Equal(t, allowed, watchVerdict(ctx, conn, "a", ""))

	enableAuth(t, admin)
	requireRefusedInTime(ctx, t, conn, anonymous)

	root, alice := clientAs(t, etcd.Addr, "root"), as(ctx, login(t, conn, "alice"))
	watch := watching(t, clientAs(t, proxy.Addr, "alice"), "a")
	put(t, root, "a", "1")
	require.Equal(t, []string{"PUT a=1"}, events(t, watch, 1))
	require.Equal(t, allowed, watchVerdict(alice, conn, "a", ""))

	ok(t)(root.UserRevokeRole(ctx, "alice", "alice"))
	requireRefusedInTime(alice, t, conn, denied)

	ok(t)(root.UserGrantRole(ctx, "alice", "alice"))
	require.Equal(t, allowed, watchVerdict(alice, conn, "a", ""), "a grant counts at once")

	ok(t)(root.AuthDisable(ctx))
	require.Equal(t, allowed, watchVerdict(ctx, conn, "a", ""))
	proxy.WaitReady()
	require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))
}

func TestAuthChangesMadeThroughTheProxyTakeEffectAtOnce(t *testing.T) {
	t.Parallel()
	ctx, etcd := bounded(t), startEtcd(t)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "reads mirror")
	conn, admin := rig.Conn(t, proxy.Addr), rig.Client(t, proxy.Addr)
	addUser(t, admin, "alice", onPrefix(read, "a"))
	require.Equal(t, allowed, watchVerdict(ctx, conn, "a", ""))
	enableAuth(t, admin)
	require.Equal(t, anonymous, watchVerdict(ctx, conn, "a", ""))

	root, alice := clientAs(t, proxy.Addr, "root"), as(ctx, login(t, conn, "alice"))
	require.Equal(t, allowed, watchVerdict(alice, conn, "a", ""))
	ok(t)(root.UserRevokeRole(ctx, "alice", "alice"))
	require.Equal(t, denied, watchVerdict(alice, conn, "a", ""))
	require.Equal(t, denied, readVerdict(alice, conn, "a", ""))
}

func TestRolesApplyToKeysAsStoredUnderANamespace(t *testing.T) {
	t.Parallel()
	ctx, etcd := bounded(t), startEtcd(t)
	admin := etcd.Client()
	addUser(t, admin, "tenant", onPrefix(readWrite, "/ns/"))
	addUser(t, admin, "outsider", onPrefix(readWrite, "a"))
	enableAuth(t, admin)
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
	ctx, etcd := bounded(t), startEtcd(t)
	enableAuth(t, etcd.Client())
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
