package call

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

func FuzzSurveyAgreesWithDecoding(f *testing.F) {
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("k")}}}
	nested := &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Failure: []*pb.RequestOp{put}}}}
	f.Add(must(proto.Marshal(&pb.TxnRequest{Compare: []*pb.Compare{{}}, Success: []*pb.RequestOp{nested}})))
	f.Add([]byte("\x0a\x01a\x12\x01p\x0a\x01b"))
	f.Fuzz(func(t *testing.T, request []byte) {
		count, mayWrite := surveyTxn(request, 0)
		if txn := new(pb.TxnRequest); rpc.Unmarshal(request, txn) == nil {
			decoded := len(slices.Collect(Touches(txn)))
			require.GreaterOrEqual(t, count, decoded)
			require.True(t, mayWrite || !writes(txn))
		}
		if login := new(pb.AuthenticateRequest); rpc.Unmarshal(request, login) == nil {
			require.Equal(t, login.Name, loginName(request))
		}
	})
}
