package api

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// leaseLookups is how many leases are inspected at once for one list.
const leaseLookups = 16

// A namespace moves the keys of messages in and out of a prefix.
type namespace struct{ keyspace.Namespace }

// enter prefixes every key of a request.
func (n namespace) enter(req proto.Message) {
	switch r := req.(type) {
	case *pb.RangeRequest:
		r.Key, r.RangeEnd = n.Range(r.Key, r.RangeEnd)
	case *pb.DeleteRangeRequest:
		r.Key, r.RangeEnd = n.Range(r.Key, r.RangeEnd)
	case *pb.PutRequest:
		r.Key = n.Key(r.Key)
	case *pb.TxnRequest:
		for _, c := range r.Compare {
			c.Key, c.RangeEnd = n.Range(c.Key, c.RangeEnd)
		}
		for _, op := range slices.Concat(r.Success, r.Failure) {
			n.enter(chosen(op))
		}
	case *v3lockpb.LockRequest:
		r.Name = n.name(r.Name)
	case *v3lockpb.UnlockRequest:
		r.Key = n.Key(r.Key)
	case *v3electionpb.CampaignRequest:
		r.Name = n.name(r.Name)
	case *v3electionpb.LeaderRequest:
		r.Name = n.name(r.Name)
	case *v3electionpb.ProclaimRequest:
		n.enterLeader(r.Leader)
	case *v3electionpb.ResignRequest:
		n.enterLeader(r.Leader)
	}
}

// name is Key for a lock or election, whose name etcd allows to be empty.
func (n namespace) name(name []byte) []byte { return slices.Concat([]byte(n.Namespace), name) }

func (n namespace) enterLeader(leader *v3electionpb.LeaderKey) {
	if leader != nil {
		leader.Name, leader.Key = n.name(leader.Name), n.Key(leader.Key)
	}
}

// chosen returns the one message in a RequestOp or ResponseOp, or nil.
func chosen(op proto.Message) proto.Message {
	m := op.ProtoReflect()
	if field := m.WhichOneof(m.Descriptor().Oneofs().Get(0)); field != nil {
		return m.Get(field).Message().Interface()
	}
	return nil
}

// leave strips every key of a response.
func (n namespace) leave(resp proto.Message) {
	switch r := resp.(type) {
	case *pb.RangeResponse:
		n.strip(r.GetKvs()...)
	case *pb.RangeStreamResponse:
		n.leave(r.RangeResponse)
	case *pb.PutResponse:
		n.strip(r.PrevKv)
	case *pb.DeleteRangeResponse:
		n.strip(r.PrevKvs...)
	case *pb.TxnResponse:
		for _, op := range r.Responses {
			n.leave(chosen(op))
		}
	case *pb.LeaseTimeToLiveResponse:
		r.Keys = slices.DeleteFunc(r.Keys, n.foreign)
		for i, key := range r.Keys {
			r.Keys[i] = n.Strip(key)
		}
	case *v3lockpb.LockResponse:
		r.Key = n.Strip(r.Key)
	case *v3electionpb.CampaignResponse:
		if r.Leader != nil {
			r.Leader.Name, r.Leader.Key = n.Strip(r.Leader.Name), n.Strip(r.Leader.Key)
		}
	case *v3electionpb.LeaderResponse:
		n.strip(r.Kv)
	}
}

func (n namespace) strip(kvs ...*mvccpb.KeyValue) {
	for _, kv := range kvs {
		if kv != nil {
			kv.Key = n.Strip(kv.Key)
		}
	}
}

func (n namespace) foreign(key []byte) bool { return !n.Holds(key) }

// foreignLease reports whether a lease holds a key outside the namespace. Lease
// IDs are the cluster's, so its keys are all that tell whose a lease is.
func (h *Handler) foreignLease(ctx context.Context, id int64) (bool, error) {
	resp, err := pb.NewLeaseClient(h.cluster.Upstream.Callers()).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})
	return slices.ContainsFunc(resp.GetKeys(), namespace{h.opts.Namespace}.foreign), err
}

func (h *Handler) checkRevoke(call *rpc.Stream, id int64) error {
	foreign, err := h.foreignLease(upstream.OnBehalf(call.Context(), call.Metadata()), id)
	if foreign {
		return status.Error(codes.PermissionDenied, "etcd_proxy: the lease holds keys outside the namespace")
	}
	return err
}

func (h *Handler) hideForeignLeases(call *rpc.Stream, list *pb.LeaseLeasesResponse) error {
	lookups, ctx := errgroup.WithContext(upstream.OnBehalf(call.Context(), call.Metadata()))
	lookups.SetLimit(leaseLookups)
	for i, l := range list.Leases {
		lookups.Go(contain.Func(func() error {
			foreign, err := h.foreignLease(ctx, l.ID)
			if foreign {
				list.Leases[i] = nil
			}
			return err
		}))
	}
	err := lookups.Wait()
	list.Leases = slices.DeleteFunc(list.Leases, func(l *pb.LeaseStatus) bool { return l == nil })
	return err
}
