package limit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// A fixture has the lease 0xa with the lock l/a, which the proxy knows, and the lease 0xb with the
// lock l/b, which only etcd knows. Its client has used up its one write a second.
type fixture struct {
	grpc.ClientConnInterface
	questions int
	outcome   error
}

func lockOf(key []byte, lease int64) *mvccpb.KeyValue {
	if string(key) != fmt.Sprintf("l/%x", lease) {
		return nil
	}
	return &mvccpb.KeyValue{Lease: lease, CreateRevision: 5}
}

func (f *fixture) answer(_ context.Context, req proto.Message) (proto.Message, error) {
	f.questions++
	if req, ok := req.(*pb.LeaseTimeToLiveRequest); ok && req.ID == 0xb {
		return &pb.LeaseTimeToLiveResponse{GrantedTTL: 5}, nil
	}
	if req, ok := req.(*pb.RangeRequest); ok && lockOf(req.Key, 0xb) != nil {
		return &pb.RangeResponse{Kvs: []*mvccpb.KeyValue{lockOf(req.Key, 0xb)}}, nil
	}
	return nil, nil
}

func newFixture(t *testing.T) *fixture {
	f, bench := new(fixture), &calltest.Bench{Limit: account.Limit{Writes: 1}}
	etcd := calltest.Etcd(func(context.Context, proto.Message) (proto.Message, error) { return nil, f.outcome })
	f.ClientConnInterface = bench.Conn(etcd, &Stage{
		Clients:  &bench.Clients,
		InUse:    func(lease int64) bool { return lease == 0xa },
		Mirrored: func(_ context.Context, key []byte) *mvccpb.KeyValue { return lockOf(key, 0xa) },
		AsCaller: new(calltest.Bench).Conn(calltest.Etcd(f.answer)),
	})
	require.False(t, f.limits(t, &pb.PutRequest{}))
	return f
}

func (f *fixture) limits(t *testing.T, req proto.Message) bool {
	i := slices.IndexFunc(call.All, func(m *call.Method) bool { return m.Shape == call.Unary && m.Request == req.ProtoReflect().Type() })
	return errors.Is(f.Invoke(t.Context(), call.All[i].Path, req, new(pb.PutResponse)), errTooMany)
}

func resign(compared string, created int64) *pb.TxnRequest {
	return &pb.TxnRequest{
		Compare: []*pb.Compare{{Key: []byte(compared), Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: created}}},
		Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte("l/a")}}}},
	}
}

func TestOnlyAWriteThatGivesSomethingUpIsSpared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		for _, req := range []proto.Message{
			&pb.RangeRequest{}, &pb.LeaseRevokeRequest{ID: 0xa}, &pb.LeaseRevokeRequest{ID: 0xb},
			&v3lockpb.UnlockRequest{Key: []byte("l/a")}, &pb.DeleteRangeRequest{Key: []byte("l/b")}, resign("l/a", 5),
			&v3electionpb.ResignRequest{Leader: &v3electionpb.LeaderKey{Key: []byte("l/a"), Rev: 5}},
		} {
			require.False(t, f.limits(t, req), req)
		}
		for _, req := range []proto.Message{
			&pb.PutRequest{}, &pb.LeaseRevokeRequest{ID: 0xc}, &v3lockpb.UnlockRequest{Key: []byte("l/c")}, &v3lockpb.UnlockRequest{},
			&pb.DeleteRangeRequest{Key: []byte("l/a"), RangeEnd: []byte("m")}, resign("l/a", 4), resign("other", 5),
			&v3electionpb.ResignRequest{}, &v3electionpb.ResignRequest{Leader: &v3electionpb.LeaderKey{Key: []byte("l/a"), Rev: 4}},
		} {
			require.True(t, f.limits(t, req), req)
		}
	})
}

func TestAFloodOfFalseRevokesCostsEtcdLittleAndNoRealOneItsPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		for id := range int64(100) {
			require.True(t, f.limits(t, &pb.LeaseRevokeRequest{ID: 100 + id}))
		}
		require.Equal(t, 20, f.questions)
		require.False(t, f.limits(t, &pb.LeaseRevokeRequest{ID: 0xa}))
	})
}

func TestAReleaseThatKeepsFailingIsLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, revoke := newFixture(t), &pb.LeaseRevokeRequest{ID: 0xa}
		for range 2 * maxAttempts {
			require.False(t, f.limits(t, revoke))
		}
		f.outcome = rpctypes.ErrGRPCPermissionDenied
		for range maxAttempts {
			require.False(t, f.limits(t, revoke))
		}
		require.True(t, f.limits(t, revoke))
	})
}
