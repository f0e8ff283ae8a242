package receive

import (
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

func txnOf(steps int) *pb.TxnRequest {
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{}}}
	return &pb.TxnRequest{Success: slices.Repeat([]*pb.RequestOp{put}, steps)}
}

func TestOnlyASmallRequestIsDecodedAsItIsRead(t *testing.T) {
	var decoded, writes bool
	note := func(ctx context.Context, c *call.Call) (*call.Reply, error) {
		decoded, writes = c.Message != nil, c.Writes
		return calltest.Answers(nil)(ctx, c)
	}
	for _, c := range []struct {
		stages  []call.Stage
		steps   int
		decoded bool
	}{{[]call.Stage{Read{}}, 10, true}, {[]call.Stage{Read{}}, 1000, false}, {[]call.Stage{Read{}, Decode{}}, 1000, true}} {
		_, err := pb.NewKVClient(new(calltest.Bench).Bare(note, c.stages...)).Txn(t.Context(), txnOf(c.steps))
		require.NoError(t, err)
		require.Equal(t, c.decoded, decoded)
		require.True(t, writes)
	}
}

func TestATransactionThatWouldOutgrowTheBudgetIsNotDecoded(t *testing.T) {
	_, err := pb.NewKVClient(new(calltest.Bench).Bare(calltest.Answers(nil), Read{}, Decode{})).Txn(t.Context(), txnOf(10_000))
	require.ErrorIs(t, err, rpctypes.ErrGRPCTooManyOps)
}

func TestACallThatHasPassedThisProxyIsRefused(t *testing.T) {
	kv := pb.NewKVClient(new(calltest.Bench).Conn(calltest.Answers(nil), NoLoop{func(via []string) bool { return slices.Contains(via, "me") }}))
	_, err := kv.Range(metadata.AppendToOutgoingContext(t.Context(), upstream.ViaKey, "other"), &pb.RangeRequest{})
	require.NoError(t, err)
	_, err = kv.Range(metadata.AppendToOutgoingContext(t.Context(), upstream.ViaKey, "me"), &pb.RangeRequest{})
	require.ErrorIs(t, err, call.ErrLoop)
}
