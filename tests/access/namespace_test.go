package access

import (
	"context"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// anonymize clears the fields that tell one cluster from another.
func anonymize(m protoreflect.Message) {
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Name() == "cluster_id" || field.Name() == "member_id" || field.Name() == "raft_term":
			m.Clear(field)
		case field.Message() != nil && field.IsList():
			for i := range value.List().Len() {
				anonymize(value.List().Get(i).Message())
			}
		case field.Message() != nil:
			anonymize(value.Message())
		}
		return true
	})
}

func outcomes(ctx context.Context, send route, method protoreflect.MethodDescriptor, req proto.Message) (all []string) {
	replies, err := send(ctx, method, req)
	for _, reply := range replies {
		anonymize(reply.ProtoReflect())
		all = append(all, outcome(reply, nil))
	}
	return append(all, status.Convert(err).String())
}

func TestANamespaceLooksLikeAClusterOfItsOwn(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ prefix, handler string }{
		"reads upstream": {"/ns/", "namespace /ns/"},
		"reads mirror":   {"é", "namespace é\nreads mirror"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, alone, shared := rig.Bounded(t), rig.StartQuickEtcd(t), rig.StartQuickEtcd(t)
			// Both clusters go through the same revisions, and end them compacted.
			var neighbours []clientv3.Op
			for _, key := range append([]string{c.prefix[:len(c.prefix)-1], clientv3.GetPrefixRangeEnd(c.prefix)}, bounds...) {
				neighbours = append(neighbours, clientv3.OpPut(key, secret))
			}
			for etcd, last := range map[*rig.Etcd]clientv3.Op{alone: clientv3.OpDelete("", clientv3.WithPrefix()), shared: clientv3.OpPut("z", secret)} {
				client := etcd.Client()
				rig.Must(t)(client.Txn(ctx).Then(neighbours...).Commit())
				rig.Must(t)(client.Do(ctx, last))
				rig.Must(t)(client.Compact(ctx, 3))
				rig.Must(t)(pb.NewLeaseClient(client.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 600}))
			}
			proxy := startProxy(t, shared.Addr, "", c.handler)
			clients := []*clientv3.Client{alone.Client(), rig.Client(t, proxy.Addr)}
			var watches []clientv3.WatchChan
			for _, client := range clients {
				watches = append(watches, watching(t, client, "", clientv3.WithPrefix(), clientv3.WithPrevKV()))
			}

			direct, proxied := overGRPC(rig.Conn(t, alone.Addr)), overGRPC(rig.Conn(t, proxy.Addr))
			f := filler{rng: rand.New(rand.NewPCG(3, 0)), keys: append([]string{""}, bounds...), leases: []int64{7, 7, 8}, numbers: []int64{1, 2, 3, 20, 100}}
			kv := (&pb.RangeRequest{}).ProtoReflect().Descriptor().ParentFile().Services().ByName("KV").Methods()
			for range 700 {
				method := kv.ByName(pick(f.rng, []protoreflect.Name{"Range", "RangeStream", "Put", "Put", "Put", "DeleteRange", "Txn", "Txn"}))
				req := f.fill(dynamicpb.NewMessage(method.Input()))
				require.Equal(t, outcomes(ctx, direct, method, req), outcomes(ctx, proxied, method, req), "%s {%v}", method.Name(), req)
			}

			histories := make([][]string, len(clients))
			for i, client := range clients {
				for last, seen := rig.Put(t, client, "last", ""), int64(0); seen < last; {
					resp, open := <-watches[i]
					require.True(t, open)
					require.NoError(t, resp.Err())
					for _, e := range resp.Events {
						histories[i], seen = append(histories[i], e.String()), e.Kv.ModRevision
					}
				}
			}
			require.Greater(t, len(histories[0]), 100)
			require.Equal(t, histories[0], histories[1])
		})
	}
}

func TestANamespaceSeesAndRevokesOnlyItsOwnLeases(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin, tenant := etcd.Client(), rig.Client(t, startProxy(t, etcd.Addr, "", "namespace /ns/").Addr)
	own, mixed, foreign := grant(t, tenant), grant(t, admin), grant(t, admin)
	rig.Put(t, tenant, "own", "", clientv3.WithLease(own))
	rig.Put(t, tenant, "mixed", "", clientv3.WithLease(mixed))
	rig.Put(t, admin, "/out/mixed", "", clientv3.WithLease(mixed))
	rig.Put(t, admin, "/out/foreign", "", clientv3.WithLease(foreign))

	for id, want := range map[clientv3.LeaseID][][]byte{own: {[]byte("own")}, mixed: {[]byte("mixed")}, foreign: nil} {
		lease, err := tenant.TimeToLive(ctx, id, clientv3.WithAttachedKeys())
		require.NoError(t, err)
		require.Equal(t, want, lease.Keys)
	}
	list, err := tenant.Leases(ctx)
	require.NoError(t, err)
	require.Equal(t, []clientv3.LeaseStatus{{ID: own}}, list.Leases)

	for _, id := range []clientv3.LeaseID{mixed, foreign} {
		_, err := tenant.Revoke(ctx, id)
		require.Equal(t, codes.PermissionDenied, status.Code(err), err)
	}
	rig.Must(t)(tenant.KeepAliveOnce(ctx, own))
	rig.Must(t)(tenant.Revoke(ctx, own))
	require.Equal(t, []string{"/ns/mixed", "/out/foreign", "/out/mixed"}, keys(t, admin))
}

func TestNamespacesHaveTheirOwnLocksAndElections(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Handler: "namespace /a/"}
	other := options.AddSite(t, "namespace /b/")
	addrs, admin := []string{rig.StartProxy(t, options).Addr, other}, etcd.Client()

	// Neither waits for the other, though both use the same names.
	var release []func()
	for i, addr := range addrs {
		conn, lease := rig.Conn(t, addr), int64(i+1)
		locks, elections := v3lockpb.NewLockClient(conn), v3electionpb.NewElectionClient(conn)
		rig.Must(t)(pb.NewLeaseClient(conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: lease, TTL: 600}))
		lock, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: []byte("lock"), Lease: lease})
		require.NoError(t, err)
		won, err := elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte("vote"), Lease: lease, Value: []byte("first")})
		require.NoError(t, err)
		require.Equal(t, "vote", string(won.Leader.Name))
		require.Equal(t, []string{string(lock.Key), string(won.Leader.Key)}, keys(t, rig.Client(t, addr)))

		observer, err := elections.Observe(ctx, &v3electionpb.LeaderRequest{Name: []byte("vote")})
		require.NoError(t, err)
		for _, value := range []string{"first", addr} {
			seen, err := observer.Recv()
			require.NoError(t, err)
			require.Equal(t, won.Leader.Key, seen.Kv.Key)
			require.Equal(t, value, string(seen.Kv.Value))
			rig.Must(t)(elections.Proclaim(ctx, &v3electionpb.ProclaimRequest{Leader: won.Leader, Value: []byte(addr)}))
		}
		leader, err := elections.Leader(ctx, &v3electionpb.LeaderRequest{Name: []byte("vote")})
		require.NoError(t, err)
		require.Equal(t, won.Leader.Key, leader.Kv.Key)
		release = append(release, func() {
			rig.Must(t)(locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: lock.Key}))
			rig.Must(t)(elections.Resign(ctx, &v3electionpb.ResignRequest{Leader: won.Leader}))
		})
	}
	require.Equal(t, []string{"/a/lock/1", "/a/vote/1", "/b/lock/2", "/b/vote/2"}, keys(t, admin))
	release[0]()
	require.Equal(t, []string{"/b/lock/2", "/b/vote/2"}, keys(t, admin))
}
