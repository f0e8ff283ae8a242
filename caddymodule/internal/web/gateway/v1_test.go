package gateway

import (
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

func TestDialectV1WritesTheBytesOfOldEtcd(t *testing.T) {
	reply := &pb.AuthUserListResponse{Header: &pb.ResponseHeader{Revision: 7, RaftTerm: 2}, Users: []string{"a, b", "<c>"}}
	const text = `{"header":{"revision":"7","raft_term":"2"},"users":["a, b","\u003cc\u003e"]}`
	const failure = `{"error":{"grpc_code":1,"http_code":408,"message":"gone","http_status":"Request Timeout"}}`
	for want, v := range map[string]any{
		text:                        reply,
		`{"result":` + text + "}\n": map[string]any{"result": reply},
		failure:                     map[string]proto.Message{"error": status.New(codes.Canceled, "gone").Proto()},
	} {
		got, err := marshalV1(v)
		require.NoError(t, err)
		require.Equal(t, want, string(got))
	}
}
