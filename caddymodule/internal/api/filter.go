package api

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"
)

// A filter changes the replies of a forwarded call. It may be nil.
type filter func([]byte) ([]byte, error)

// filterFor returns what the handler's options and services do to the replies of a forwarded call.
func (h *Handler) filterFor(op *operation) filter {
	return h.serviceFilter(op).then(h.leaveNamespace(op))
}

// serviceFilter lets the proxy's own services see etcd's reply.
func (h *Handler) serviceFilter(op *operation) filter {
	leases, ctx := h.cluster.Leases, op.call.Context()
	if op.call.Method() == pb.Auth_Authenticate_FullMethodName {
		return h.noteLogin(loginName(op.request))
	}
	switch req := op.message.(type) {
	case *pb.LeaseGrantRequest:
		return editing(new(pb.LeaseGrantResponse), func(resp *pb.LeaseGrantResponse) error {
			return leases.Granted(ctx, op.client.Name(), resp, req.ID != 0)
		})
	case *pb.LeaseRevokeRequest:
		return func(msg []byte) ([]byte, error) {
			leases.Revoked(req.ID)
			return msg, nil
		}
	case *pb.LeaseTimeToLiveRequest:
		return editing(new(pb.LeaseTimeToLiveResponse), func(resp *pb.LeaseTimeToLiveResponse) error { return leases.Correct(ctx, resp) })
	}
	return nil
}

// editing decodes each reply into resp for edit, which may change it.
func editing[Resp proto.Message](resp Resp, edit func(Resp) error) filter {
	return func(msg []byte) ([]byte, error) {
		defer proto.Reset(resp)
		if err := proto.Unmarshal(msg, resp); err != nil {
			return nil, err
		}
		if err := edit(resp); err != nil {
			return nil, err
		}
		return proto.Marshal(resp)
	}
}

func (f filter) then(next filter) filter {
	if f == nil {
		return next
	}
	if next == nil {
		return f
	}
	return func(msg []byte) ([]byte, error) {
		msg, err := f(msg)
		if err != nil {
			return nil, err
		}
		return next(msg)
	}
}
