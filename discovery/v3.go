package discovery

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	watchMethod = pb.Watch_Watch_FullMethodName
	healthCheck = healthpb.Health_Check_FullMethodName
)

func (s *Service) serveV3(call *rpc.Stream, allowed *allowance) error {
	operation, err := "other", allowed.request()
	switch method := call.Method(); {
	case err != nil:
	case method == pb.KV_Range_FullMethodName:
		operation, err = "read", rpc.Unary(call, s.rangeV3)
	case method == pb.KV_Put_FullMethodName:
		operation, err = "register", rpc.Unary(call, s.putV3)
		if errors.Is(err, errFull) {
			// etcd retries a failed put forever. After one that seems to succeed, it
			// reads the list, finds it full, and exits saying so.
			_, _ = s.finish(call.Context(), operation, err)
			return call.Send(&pb.PutResponse{Header: s.header(0)})
		}
	case method == watchMethod:
		operation, err = "wait", s.watchV3(call, allowed)
	case method == healthCheck:
		operation, err = "health", rpc.Unary(call, func(context.Context, *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
			return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, s.health()
		})
	default:
		err = errMethod
	}
	ctx := call.Context()
	if _, framing := status.FromError(err); err != nil && framing && ctx.Err() == nil && !errors.As(err, new(storeError)) {
		s.opts.Finished(operation, "invalid")
		return err
	}
	v, shown := s.finish(ctx, operation, err)
	if shown == nil {
		return nil
	}
	if call.Method() == watchMethod && errors.Is(err, errLimit) {
		wake.Sleep(ctx, refusalDelay)
	}
	return status.Error(v.code, "etcd_discovery: "+shown.Error())
}

// A storeError is any error of the registry, which may be a status of etcd's.
// It is told apart from a status about the caller's own framing.
type storeError struct{ error }

func (e storeError) Unwrap() error { return e.error }

func (s *Service) health() error {
	if err := errors.Join(s.registry.up.Fault(), s.registry.watches.Fault()); err != nil {
		return storeError{err}
	}
	return nil
}

// splitKey returns the token that a key names, and the rest from its slash on.
func splitKey(key []byte) (tokenID, rest string) {
	name, ours := strings.CutPrefix(string(key), registryPrefix)
	if i := strings.IndexByte(name, '/'); ours && i > 0 {
		return name[:i], name[i:]
	}
	return "", ""
}

// selectsMembers reports whether a range is the prefix of one token's members.
func selectsMembers(key, end []byte) bool {
	_, rest := splitKey(key)
	return (rest == membersKey || rest == membersKey+"/") && string(end) == clientv3.GetPrefixRangeEnd(string(key))
}

func (s *Service) header(rev int64) *pb.ResponseHeader {
	origin := s.registry.up.Origin()
	return &pb.ResponseHeader{ClusterId: origin.Cluster, MemberId: origin.Member, RaftTerm: origin.Term, Revision: rev}
}

func keyValue(key, value string, rev int64) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{Key: []byte(key), Value: []byte(value), CreateRevision: rev, ModRevision: rev, Version: 1}
}

func (s *Service) rangeV3(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	id, rest := splitKey(req.Key)
	size := rest == sizeKey && len(req.RangeEnd) == 0
	plain := proto.Equal(req, &pb.RangeRequest{Key: req.Key, RangeEnd: req.RangeEnd, Serializable: req.Serializable})
	if !plain || !size && !selectsMembers(req.Key, req.RangeEnd) {
		return nil, errOutside
	}
	t, err := s.registry.load(ctx, id)
	if err != nil && !errors.Is(err, errNoToken) {
		return nil, storeError{err}
	}
	resp := &pb.RangeResponse{Header: s.header(t.Rev)}
	if size && err == nil {
		resp.Kvs = append(resp.Kvs, keyValue(string(req.Key), strconv.Itoa(t.Size), t.mintedAt))
	} else {
		for _, m := range slices.SortedFunc(slices.Values(t.Members), func(a, b member) int { return strings.Compare(a.ID, b.ID) }) {
			resp.Kvs = append(resp.Kvs, keyValue(memberKey(id, m.ID), m.Value, m.Rev))
		}
	}
	resp.Count = int64(len(resp.Kvs))
	return resp, nil
}

func (s *Service) putV3(ctx context.Context, req *pb.PutRequest) (*pb.PutResponse, error) {
	tokenID, rest := splitKey(req.Key)
	id, isMember := strings.CutPrefix(rest, membersKey+"/")
	if !isMember || !proto.Equal(req, &pb.PutRequest{Key: req.Key, Value: req.Value}) {
		return nil, errOutside
	}
	t, _, err := s.register(ctx, tokenID, id, string(req.Value))
	if err != nil {
		return nil, storeError{err}
	}
	return &pb.PutResponse{Header: s.header(t.Rev)}, nil
}
