package api

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// leaseFilter lets the lease service see a call's request and etcd's response.
func (h *Handler) leaseFilter(call *rpc.Stream) filter {
	leases := h.cluster.Leases
	switch call.Method() {
	case pb.Lease_LeaseGrant_FullMethodName:
		return inspect(new(pb.LeaseGrantRequest), new(pb.LeaseGrantResponse), func(req *pb.LeaseGrantRequest, resp *pb.LeaseGrantResponse) error {
			return leases.Granted(call.Context(), resp, req.ID != 0)
		})
	case pb.Lease_LeaseRevoke_FullMethodName:
		return inspect(new(pb.LeaseRevokeRequest), new(pb.LeaseRevokeResponse), func(req *pb.LeaseRevokeRequest, _ *pb.LeaseRevokeResponse) error {
			leases.Revoked(req.ID)
			return nil
		})
	case pb.Lease_LeaseTimeToLive_FullMethodName:
		return inspect(new(pb.LeaseTimeToLiveRequest), new(pb.LeaseTimeToLiveResponse), func(_ *pb.LeaseTimeToLiveRequest, resp *pb.LeaseTimeToLiveResponse) error {
			return leases.Correct(call.Context(), resp)
		})
	}
	return filter{}
}

// inspect decodes a unary call into req and resp for f, which may change resp.
func inspect[Req, Resp proto.Message](req Req, resp Resp, f func(Req, Resp) error) filter {
	return filter{
		request: func(msg []byte) ([]byte, error) { return msg, rpc.Unmarshal(msg, req) },
		response: func(msg []byte) ([]byte, error) {
			if err := proto.Unmarshal(msg, resp); err != nil {
				return nil, err
			}
			if err := f(req, resp); err != nil {
				return nil, err
			}
			return proto.Marshal(resp)
		},
	}
}

// around returns a filter that has inner between itself and etcd.
func (f filter) around(inner filter) filter {
	return filter{request: chain(f.request, inner.request), response: chain(inner.response, f.response)}
}

func chain(first, second func([]byte) ([]byte, error)) func([]byte) ([]byte, error) {
	if first == nil {
		return second
	}
	if second == nil {
		return first
	}
	return func(msg []byte) ([]byte, error) {
		msg, err := first(msg)
		if err != nil {
			return nil, err
		}
		return second(msg)
	}
}
