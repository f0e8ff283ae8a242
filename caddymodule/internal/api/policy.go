package api

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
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

// restricted reports whether the handler has a namespace or is read-only.
func (h *Handler) restricted() bool { return h.opts.Namespace != "" || h.opts.ReadOnly }

// permit refuses what a restricted handler does not offer. Behind one, etcd gets the
// request as it was decoded and checked here, never the caller's own bytes.
func (h *Handler) permit(op *operation) (err error) {
	switch method := op.call.Method(); {
	case h.opts.Namespace != "" && method == pb.Maintenance_Snapshot_FullMethodName:
		return mirror.ErrNamespaced
	case h.opts.Namespace != "" && rules[method]&confined == 0 && !asksOnlyPermission(op.message):
		return errUnconfined
	case h.opts.ReadOnly && (rules[method]&reads == 0 || op.writes):
		return errReadOnly
	case !h.restricted() || op.method.shape == Duplex:
		return nil
	}
	switch req := op.message.(type) {
	case *pb.AlarmRequest:
		if op.writes {
			return errUnconfined
		}
	case *pb.LeaseRevokeRequest:
		if err := h.checkRevoke(op.call, req.ID); err != nil {
			return err
		}
	}
	op.request, err = proto.Marshal(op.message)
	return err
}

// leaveNamespace returns the filter that keeps a client's replies to its namespace, if it has one.
func (h *Handler) leaveNamespace(op *operation) filter {
	if h.opts.Namespace == "" {
		return nil
	}
	return editing(op.method.response.New().Interface(), func(resp proto.Message) error {
		if list, ok := resp.(*pb.LeaseLeasesResponse); ok {
			if err := h.hideForeignLeases(op.call, list); err != nil {
				return err
			}
		}
		namespace{h.opts.Namespace}.leave(resp)
		return nil
	})
}
