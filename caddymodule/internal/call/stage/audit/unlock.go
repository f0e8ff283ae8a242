package audit

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
)

// A deletion is what etcd's Unlock or Resign does. Their replies do not say whether they have deleted
// anything, and the deletion's does, so that is sent in their place.
type deletion struct {
	path    string
	request proto.Message
}

func asDelete(req proto.Message) (_ deletion, ok bool) {
	switch r := req.(type) {
	case *v3lockpb.UnlockRequest:
		return deletion{pb.KV_DeleteRange_FullMethodName, &pb.DeleteRangeRequest{Key: r.Key}}, true
	case *v3electionpb.ResignRequest:
		key := r.Leader.GetKey()
		stillOwn := &pb.Compare{Key: key, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: r.Leader.GetRev()}}
		del := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: key}}}
		// Without a leader, etcd has an error of its own to give.
		return deletion{pb.KV_Txn_FullMethodName, &pb.TxnRequest{Compare: []*pb.Compare{stillOwn}, Success: []*pb.RequestOp{del}}}, r.Leader != nil
	}
	return deletion{}, false
}

// send turns the call into the deletion while handle runs, and the outcome back into the call's.
func (d deletion) send(c *call.Call, handle func() (*call.Reply, error)) (*call.Reply, error) {
	method, message := c.Method, c.Message
	defer func() { c.Method, c.Message = method, message }()
	standIn, _ := call.Lookup(d.path)
	renamed := *standIn
	renamed.Name = method.Name
	c.Method, c.Message = &renamed, d.request
	c.Changed()

	reply, err := handle()
	if err != nil {
		return nil, call.AsOfLockService(err)
	}
	// Both replies are a header alone, in the field where every reply has it.
	var header v3lockpb.UnlockResponse
	return reply, reply.Edit(&header, func() error {
		header.ProtoReflect().SetUnknown(nil)
		return nil
	})
}
