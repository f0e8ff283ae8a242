package api

import (
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// An operation is a call, and what the handler has learned of it.
type operation struct {
	call   *rpc.Stream
	method method
	client *account.Call
	// unproven is nil unless the call is to show whose its token is.
	unproven *claim
	began    time.Time

	// request is what etcd is to get. message is the same decoded, with its keys as they are
	// stored. Both are nil for a Duplex call.
	request []byte
	message proto.Message
	// writes is whether the call could change the cluster.
	writes bool

	// revision is that of the last reply.
	revision int64
	// record is nil unless the call may be audited.
	record *record
}

// read receives the call's one request.
func (h *Handler) read(op *operation) (err error) {
	if op.request, err = op.call.RecvOnly(); err != nil {
		return err
	}
	op.message = op.method.request.New().Interface()
	err = rpc.Unmarshal(op.request, op.message)
	if err != nil && strings.HasPrefix(op.call.Method(), authService) && !h.restricted() && h.opts.Audit == AuditNothing {
		// Before 3.7, etcd takes names and passwords that are not UTF-8.
		op.message = nil
	} else if err != nil {
		return err
	}
	namespace{h.opts.Namespace}.enter(op.message)
	switch req := op.message.(type) {
	case *pb.TxnRequest:
		op.writes = writes(req)
	case *pb.AlarmRequest:
		op.writes = req.Action != pb.AlarmRequest_GET
	}
	return nil
}

// changesCluster reports whether a method does so whatever its request.
func changesCluster(method string) bool {
	switch method {
	case pb.Lease_LeaseKeepAlive_FullMethodName, pb.Maintenance_Snapshot_FullMethodName,
		v3electionpb.Election_Leader_FullMethodName, v3electionpb.Election_Observe_FullMethodName:
		return false
	}
	return rules[method]&reads == 0
}
