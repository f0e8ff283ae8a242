package api

import (
	"net/http"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// decodedPartSize is about what a comparison or a step of a transaction takes once it is decoded.
// On the wire it can be two bytes.
const decodedPartSize = 256

// An operation is a call, and what the handler has learned of it.
type operation struct {
	call   *rpc.Stream
	method method
	// json is nil unless the call came through the gateway.
	json   *http.Request
	client *account.Call
	// unproven is nil unless the call is to show whose its token is.
	unproven *claim
	began    time.Time

	// request is what etcd is to get, and is nil for a Duplex call.
	request []byte
	// parts counts a transaction's comparisons and steps.
	parts int
	// message is the request decoded, with its keys as they are stored. It may stay nil.
	message proto.Message
	// decoded covers message.
	decoded budget.Claim
	// writes is whether the call could change the cluster.
	writes bool

	// revision is that of the last reply.
	revision int64
	// record is nil unless the call may be audited.
	record *record
}

// read receives the call's one request, and learns as much as it takes to admit that.
func (h *Handler) read(op *operation) (err error) {
	if op.request, err = op.call.RecvOnly(); err != nil {
		return err
	}
	if op.call.Method() == pb.KV_Txn_FullMethodName {
		op.parts, op.writes = surveyTxn(op.request, 0)
	}
	if op.isSmall() {
		return h.decode(op)
	}
	return nil
}

// isSmall reports whether the request is cheap to hold and to decode, even for a client that is refused.
func (op *operation) isSmall() bool { return len(op.request)+op.parts*decodedPartSize <= budget.Small }

// decode may be called again.
func (h *Handler) decode(op *operation) error {
	method := op.call.Method()
	if op.message != nil || method == pb.Cluster_MemberAdd_FullMethodName || method == pb.Cluster_MemberUpdate_FullMethodName {
		return nil // Nothing here needs their lists.
	}
	if int64(op.parts*decodedPartSize) > max(h.opts.MaxInFlight, budget.Small) {
		return rpctypes.ErrGRPCTooManyOps
	}
	if err := op.decoded.Resize(op.parts * decodedPartSize); err != nil {
		return err
	}
	message := op.method.request.New().Interface()
	if err := rpc.Unmarshal(op.request, message); err != nil {
		if strings.HasPrefix(method, authService) && !h.restricted() {
			return nil // Before 3.7, etcd takes names and passwords that are not UTF-8.
		}
		return err
	}
	op.message = message
	namespace{h.opts.Namespace}.enter(message)
	switch req := message.(type) {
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
