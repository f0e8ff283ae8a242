package access

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// create returns the reply to the creation of a watch on one key.
func (s longStream) create(key string, id int64) *pb.WatchResponse {
	s.t.Helper()
	create := &pb.WatchCreateRequest{Key: []byte(key), WatchId: id}
	require.NoError(s.t, s.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	resp, err := s.Recv()
	require.NoError(s.t, err)
	require.True(s.t, resp.Created)
	return resp
}

func TestAWatchOpenedJustAfterItsRightIsWithdrawnDoesNotLast(t *testing.T) {
	t.Parallel()
	withdrawals := map[string]func(ctx context.Context, root *clientv3.Client, user string) (any, error){
		"a revoked role": func(ctx context.Context, root *clientv3.Client, user string) (any, error) {
			return root.UserRevokeRole(ctx, user, user)
		},
		"a revoked permission": func(ctx context.Context, root *clientv3.Client, user string) (any, error) {
			return root.RoleRevokePermission(ctx, user, "a", "b")
		},
		"a deleted user": func(ctx context.Context, root *clientv3.Client, user string) (any, error) {
			return root.UserDelete(ctx, user)
		},
		"a new password": func(ctx context.Context, root *clientv3.Client, user string) (any, error) {
			return root.UserChangePassword(ctx, user, "another")
		},
	}
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t, flags(t, 600)...)
			rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
			upper := startProxy(t, etcd.Addr, credential("mirror"), "reads mirror")
			lower := startProxy(t, upper.Addr, credential("mirror"), "")
			direct := rig.Conn(t, etcd.Addr)

			for name, withdraw := range withdrawals {
				user := "user with " + name
				addUser(t, clientAs(t, etcd.Addr, "root"), user, rig.Read("a"))
				root, ctx := clientAs(t, etcd.Addr, "root"), as(ctx, login(t, direct, user))
				open := func(proxy *rig.Proxy) longStream {
					stream, err := pb.NewWatchClient(rig.Conn(t, proxy.Addr)).Watch(ctx)
					require.NoError(t, err)
					return longStream{t, stream}
				}
				atUpper, atLower := open(upper), open(lower)
				earlier := atUpper.create("a", 0)
				require.False(t, earlier.Canceled)

				rig.Must(t)(withdraw(rig.Bounded(t), root, user))
				refusal := watchVerdict(ctx, direct, "a", "")
				require.NotEqual(t, allowed, refusal)
				// The lower tier has to ask, and must not be given the upper's old answer.
				require.Equal(t, refusal, atLower.create("a", 0).CancelReason, name)
				// A client may choose the ID that stands for no watch.
				late, opened := atUpper.create("a", clientv3.InvalidWatchID), time.Now()
				if !late.Canceled {
					var err error
					late, err = atUpper.Recv()
					require.NoError(t, err)
					require.Less(t, time.Since(opened), 2*time.Second, name)
				}
				require.True(t, late.Canceled, name)
				require.Equal(t, refusal, late.CancelReason, name)

				// As on etcd, the watch from before goes on.
				rig.Put(t, clientAs(t, etcd.Addr, "root"), "a", name)
				resp, err := atUpper.Recv()
				require.NoError(t, err)
				require.Equal(t, earlier.WatchId, resp.WatchId)
				require.Len(t, resp.Events, 1, "%s: %v", name, resp)
			}
		})
	}
}

func TestAChangeToAnothersRoleCostsAClientWithAJWTNoWatch(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t, tokenKinds["jwt"](t, 600)...)
	addUser(t, etcd.Client(), "alice", rig.Read("a"))
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "")
	root, alice := clientAs(t, etcd.Addr, "root"), clientAs(t, proxy.Addr, "alice")

	first, second := watching(t, alice, "a"), watching(t, alice, "a")
	addRole(t, root, "unrelated")
	root = clientAs(t, etcd.Addr, "root")
	// The puts span the time in which the second watch is checked again.
	for i := range 15 {
		rig.Put(t, root, "a", fmt.Sprint(i))
		for _, watch := range []clientv3.WatchChan{first, second} {
			require.Equal(t, []string{fmt.Sprint("PUT a=", i)}, events(t, watch, 1))
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func TestWatchesAreCheckedAgainTogetherAndOnlyOnce(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	addUser(t, etcd.Client(), "alice", rig.Read("a"))
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	conn := rig.Conn(t, startProxy(t, etcd.Addr, credential("mirror"), "").Addr)
	stream, err := pb.NewWatchClient(conn).Watch(as(ctx, login(t, conn, "alice")))
	require.NoError(t, err)

	began, before := time.Now(), questionsTo(etcd)
	for i := range 1000 {
		require.False(t, longStream{t, stream}.create(fmt.Sprint("a", i), 0).Canceled)
	}
	took := time.Since(began).Seconds()
	time.Sleep(2 * time.Second)
	settled := questionsTo(etcd)
	const search = 12
	require.LessOrEqual(t, settled-before, search+2*(took+1))
	time.Sleep(1500 * time.Millisecond)
	require.Equal(t, settled, questionsTo(etcd))
}

func TestAFirstWatchWithAJWTFromElsewhereCostsOneQuestion(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t, tokenKinds["jwt"](t, 600)...)
	addUser(t, etcd.Client(), "alice", rig.Read("a"))
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	conn := rig.Conn(t, startProxy(t, etcd.Addr, credential("mirror"), "").Addr)
	stream, err := pb.NewWatchClient(conn).Watch(as(rig.Bounded(t), login(t, rig.Conn(t, etcd.Addr), "alice")))
	require.NoError(t, err)

	before := questionsTo(etcd)
	require.False(t, longStream{t, stream}.create("a", 0).Canceled)
	time.Sleep(1500 * time.Millisecond)
	require.Equal(t, before+1, questionsTo(etcd))
}

// questionsTo counts the questions about permissions to which etcd has said yes.
func questionsTo(etcd *rig.Etcd) float64 {
	return etcd.Metric(`grpc_server_handled_total{grpc_method="Range",grpc_code="OutOfRange"}`)
}
