package policy

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

func offered(t *testing.T, stage call.Stage, path string, req proto.Message) bool {
	err := new(calltest.Bench).Conn(calltest.Answers(nil), stage).Invoke(t.Context(), path, req, new(pb.AuthEnableResponse))
	require.True(t, err == nil || status.Code(err) == codes.PermissionDenied, err)
	return err == nil
}

func TestEachRestrictionOffersOnlyItsCalls(t *testing.T) {
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{}}}
	for _, c := range []struct {
		path               string
		req                proto.Message
		confined, readOnly bool
	}{
		{pb.KV_Range_FullMethodName, &pb.RangeRequest{}, true, true},
		{pb.KV_Put_FullMethodName, &pb.PutRequest{}, true, false},
		{pb.KV_Txn_FullMethodName, &pb.TxnRequest{}, true, true},
		{pb.KV_Txn_FullMethodName, &pb.TxnRequest{Failure: []*pb.RequestOp{put}}, true, false},
		{pb.KV_Compact_FullMethodName, &pb.CompactionRequest{}, false, false},
		{pb.Maintenance_Alarm_FullMethodName, &pb.AlarmRequest{}, true, true},
		{pb.Maintenance_Alarm_FullMethodName, &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE}, false, false},
		{pb.Maintenance_HashKV_FullMethodName, &pb.HashKVRequest{}, false, true},
		{pb.Maintenance_HashKV_FullMethodName, &pb.HashKVRequest{Revision: upstream.ImpossibleRevision}, true, true},
		{pb.Maintenance_Snapshot_FullMethodName, &pb.SnapshotRequest{}, false, false},
		{pb.Auth_UserList_FullMethodName, &pb.AuthUserListRequest{}, false, true},
		{pb.Auth_UserAdd_FullMethodName, &pb.AuthUserAddRequest{}, false, false},
		{"/etcdserverpb.KV/Later", &pb.RangeRequest{}, false, false},
	} {
		require.Equal(t, c.confined, offered(t, Confined{}, c.path, c.req), "%s %v", c.path, c.req)
		require.Equal(t, c.readOnly, offered(t, ReadOnly{}, c.path, c.req), "%s %v", c.path, c.req)
	}
}

func TestEtcdGetsNoFieldThatWasNotChecked(t *testing.T) {
	req := &pb.RangeRequest{Key: []byte("k")}
	req.ProtoReflect().SetUnknown([]byte("\xa2\x06\x01x"))
	var sent proto.Message
	etcd := calltest.Etcd(func(_ context.Context, req proto.Message) (proto.Message, error) {
		sent = req
		return nil, nil
	})
	_, err := pb.NewKVClient(new(calltest.Bench).Conn(etcd, ReadOnly{})).Range(t.Context(), req)
	require.NoError(t, err)
	require.True(t, proto.Equal(&pb.RangeRequest{Key: []byte("k")}, sent))
}
