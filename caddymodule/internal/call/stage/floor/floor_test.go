package floor

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
)

type steps []string

func (d *steps) Observe(cluster uint64, rev int64, term uint64) {
	*d = append(*d, fmt.Sprint("observe ", cluster, rev, term))
}

func (d *steps) Sync(context.Context) error {
	*d = append(*d, "sync")
	return nil
}

func TestTheProxyAgreesWithAReplyBeforeItsClientHasIt(t *testing.T) {
	header := &pb.ResponseHeader{ClusterId: 1, MemberId: 2, Revision: 3, RaftTerm: 4}
	for path, c := range map[string]struct {
		reply proto.Message
		want  steps
	}{
		pb.KV_Put_FullMethodName:          {&pb.PutResponse{Header: header}, steps{"observe 1 3 4"}},
		pb.KV_RangeStream_FullMethodName:  {&pb.RangeStreamResponse{RangeResponse: &pb.RangeResponse{Header: header}}, steps{"observe 1 3 4"}},
		pb.KV_Compact_FullMethodName:      {&pb.CompactionResponse{Header: header}, steps{"sync", "observe 1 3 4"}},
		pb.Auth_RoleDelete_FullMethodName: {&pb.AuthRoleDeleteResponse{Header: header}, steps{"forget", "observe 1 3 4"}},
	} {
		var d steps
		conn := new(calltest.Bench).Conn(calltest.Answers(c.reply), Stage{Mirror: &d, ForgetRights: func() { d = append(d, "forget") }})
		require.NoError(t, conn.Invoke(t.Context(), path, new(pb.PutRequest), proto.Clone(c.reply)))
		require.Equal(t, c.want, d, path)
	}
}
