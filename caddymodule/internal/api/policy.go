package api

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// A rule says under which restrictions a method is offered.
type rule uint8

const (
	// reads is for a method that changes nothing, or whose request is checked.
	reads rule = 1 << iota
	// confined is for one that shows and changes nothing outside a namespace.
	confined
)

// rules is an allow-list: a restricted handler refuses what is not here.
var rules = map[string]rule{
	pb.KV_Range_FullMethodName:       reads | confined,
	pb.KV_RangeStream_FullMethodName: reads | confined,
	pb.KV_Txn_FullMethodName:         reads | confined,
	pb.KV_Put_FullMethodName:         confined,
	pb.KV_DeleteRange_FullMethodName: confined,
	pb.Watch_Watch_FullMethodName:    reads | confined,

	pb.Lease_LeaseTimeToLive_FullMethodName: reads | confined,
	pb.Lease_LeaseLeases_FullMethodName:     reads | confined,
	pb.Lease_LeaseGrant_FullMethodName:      confined,
	pb.Lease_LeaseRevoke_FullMethodName:     confined,
	pb.Lease_LeaseKeepAlive_FullMethodName:  confined,

	v3lockpb.Lock_Lock_FullMethodName:             confined,
	v3lockpb.Lock_Unlock_FullMethodName:           confined,
	v3electionpb.Election_Campaign_FullMethodName: confined,
	v3electionpb.Election_Proclaim_FullMethodName: confined,
	v3electionpb.Election_Leader_FullMethodName:   confined,
	v3electionpb.Election_Observe_FullMethodName:  confined,
	v3electionpb.Election_Resign_FullMethodName:   confined,

	pb.Cluster_MemberList_FullMethodName: reads | confined,
	pb.Maintenance_Status_FullMethodName: reads | confined,
	pb.Maintenance_Alarm_FullMethodName:  reads | confined,
	pb.Maintenance_Hash_FullMethodName:   reads,
	pb.Maintenance_HashKV_FullMethodName: reads,

	pb.Auth_Authenticate_FullMethodName: reads | confined,
	pb.Auth_AuthStatus_FullMethodName:   reads | confined,
	pb.Auth_UserGet_FullMethodName:      reads,
	pb.Auth_UserList_FullMethodName:     reads,
	pb.Auth_RoleGet_FullMethodName:      reads,
	pb.Auth_RoleList_FullMethodName:     reads,

	grpc_health_v1.Health_Check_FullMethodName: reads | confined,
	grpc_health_v1.Health_List_FullMethodName:  reads | confined,
	grpc_health_v1.Health_Watch_FullMethodName: reads | confined,
}

var (
	errReadOnly   = status.Error(codes.PermissionDenied, "etcd_proxy: this endpoint is read_only")
	errUnconfined = status.Error(codes.PermissionDenied, "etcd_proxy: this request cannot be confined to a namespace")
)

func (h *Handler) permit(method string) error {
	switch {
	case h.opts.Namespace != "" && method == pb.Maintenance_Snapshot_FullMethodName:
		return watchproxy.ErrNamespaced
	case h.opts.Namespace != "" && rules[method]&confined == 0:
		return errUnconfined
	case h.opts.ReadOnly && rules[method]&reads == 0:
		return errReadOnly
	}
	return nil
}

// confine filters a permitted call of a restricted handler. etcd gets the
// request as it was decoded and checked here, never the caller's own bytes.
func (h *Handler) confine(call *rpc.Stream, m method) filter {
	ns := namespace{h.opts.Namespace}
	f := filter{request: func(msg []byte) ([]byte, error) {
		req := m.request.New().Interface()
		if err := rpc.Unmarshal(msg, req); err != nil {
			return nil, err
		}
		if err := h.check(call, req); err != nil {
			return nil, err
		}
		ns.enter(req)
		return proto.Marshal(req)
	}}
	if h.opts.Namespace != "" {
		f.response = func(msg []byte) ([]byte, error) {
			resp := m.response.New().Interface()
			if err := proto.Unmarshal(msg, resp); err != nil {
				return nil, err
			}
			if list, ok := resp.(*pb.LeaseLeasesResponse); ok {
				if err := h.hideForeignLeases(call, list); err != nil {
					return nil, err
				}
			}
			ns.leave(resp)
			return proto.Marshal(resp)
		}
	}
	return f
}

// check refuses the requests whose method alone does not tell.
func (h *Handler) check(call *rpc.Stream, req proto.Message) error {
	switch req := req.(type) {
	case *pb.TxnRequest:
		if h.opts.ReadOnly && writes(req) {
			return errReadOnly
		}
	case *pb.AlarmRequest:
		if req.Action != pb.AlarmRequest_GET && h.opts.ReadOnly {
			return errReadOnly
		} else if req.Action != pb.AlarmRequest_GET {
			return errUnconfined
		}
	case *pb.LeaseRevokeRequest:
		return h.checkRevoke(call, req.ID)
	}
	return nil
}

// writes reports whether either branch could write.
func writes(txn *pb.TxnRequest) bool {
	return slices.ContainsFunc(slices.Concat(txn.Success, txn.Failure), func(op *pb.RequestOp) bool {
		if nested := op.GetRequestTxn(); nested != nil {
			return writes(nested)
		}
		return op.GetRequestPut() != nil || op.GetRequestDeleteRange() != nil
	})
}
