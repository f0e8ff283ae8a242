package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	watchMethod = pb.Watch_Watch_FullMethodName
	healthCheck = healthpb.Health_Check_FullMethodName

	// silenceLimit is how long a stream may stay open with no watch.
	silenceLimit = 30 * time.Second
	// refusalDelay slows etcd's client, which repeats a refused watch at once.
	refusalDelay = 500 * time.Millisecond
)

func (s *Service) serveV3(call *rpc.Stream, allowed *allowance) error {
	operation, err := "other", allowed.request()
	switch method := call.Method(); {
	case err != nil:
	case method == pb.KV_Range_FullMethodName:
		operation, err = "read", rpc.Unary(call, s.rangeV3)
	case method == pb.KV_Put_FullMethodName:
		operation, err = "register", rpc.Unary(call, s.putV3)
	case method == watchMethod:
		operation, err = "wait", s.watchV3(call, allowed)
	case method == healthCheck:
		operation, err = "health", rpc.Unary(call, func(context.Context, *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
			return &healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_SERVING}, s.health()
		})
	default:
		err = errMethod
	}
	if _, framing := status.FromError(err); err != nil && framing && !errors.As(err, new(storeError)) {
		s.opts.Finished(operation, "invalid")
		return err
	}
	v, shown := s.finish(operation, err)
	if shown == nil {
		return nil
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
	// etcd retries a failed put forever. After one that seems to succeed, it reads
	// the list, finds it full, and exits saying so.
	if err != nil && !errors.Is(err, errFull) {
		return nil, storeError{err}
	}
	return &pb.PutResponse{Header: s.header(t.Rev)}, nil
}

// A v3Stream is one Watch call. Each of its watches has a goroutine.
type v3Stream struct {
	*Service
	call    *rpc.Stream
	allowed *allowance

	sending sync.Mutex
	// stops ends each open watch, and waits for it.
	stops  map[int64]func()
	nextID int64
}

func (s *Service) watchV3(call *rpc.Stream, allowed *allowance) (err error) {
	done, err := allowed.wait()
	if err != nil {
		return err
	}
	defer done()
	v := &v3Stream{Service: s, call: call, allowed: allowed, stops: map[int64]func(){}}
	defer func() {
		for _, stop := range v.stops {
			stop()
		}
	}()
	silence := time.AfterFunc(silenceLimit, func() {
		call.Abort(status.Error(codes.DeadlineExceeded, "etcd_discovery: the stream has no watch"))
	})
	defer silence.Stop()
	for {
		msg, err := call.Recv()
		if errors.Is(err, io.EOF) {
			<-call.Context().Done()
			return context.Cause(call.Context())
		}
		var req pb.WatchRequest
		if err == nil {
			err = cmp.Or(rpc.Unmarshal(msg, &req), allowed.request())
		}
		if err == nil {
			err = v.handle(&req)
		}
		if err != nil {
			return err
		}
		if silence.Stop(); len(v.stops) == 0 {
			silence.Reset(silenceLimit)
		}
	}
}

func (v *v3Stream) send(resp *pb.WatchResponse) error {
	v.sending.Lock()
	defer v.sending.Unlock()
	return cmp.Or(v.call.Send(resp), v.call.Flush())
}

func (v *v3Stream) handle(req *pb.WatchRequest) error {
	if cancel := req.GetCancelRequest(); cancel != nil && v.stops[cancel.WatchId] != nil {
		v.stops[cancel.WatchId]()
		delete(v.stops, cancel.WatchId)
		return v.send(&pb.WatchResponse{Header: v.header(0), WatchId: cancel.WatchId, Canceled: true})
	}
	create := req.GetCreateRequest()
	if create == nil {
		return nil
	}
	err := v.create(create)
	if !errors.Is(err, errOutside) && !errors.Is(err, errNoToken) && !errors.Is(err, errInvalid) {
		return err
	}
	_, _ = v.finish("wait", err)
	if errors.Is(err, errNoToken) {
		wake.Sleep(v.call.Context(), refusalDelay)
	}
	return v.send(&pb.WatchResponse{
		Header: v.header(0), WatchId: clientv3.InvalidWatchID, Created: true, Canceled: true, CancelReason: "etcd_discovery: " + err.Error(),
	})
}

func (v *v3Stream) create(req *pb.WatchCreateRequest) error {
	if !selectsMembers(req.Key, req.RangeEnd) {
		return errOutside
	}
	id := req.WatchId
	if id != clientv3.AutoWatchID && v.stops[id] != nil {
		return fmt.Errorf("%w: the watch ID is in use", errInvalid)
	}
	tokenID, _ := splitKey(req.Key)
	t, err := v.registry.load(v.call.Context(), tokenID)
	if err != nil {
		return storeError{err}
	}
	done, err := v.allowed.wait()
	if err != nil {
		return err
	}
	for taken := id == clientv3.AutoWatchID; taken; v.nextID++ {
		id, taken = v.nextID, v.stops[v.nextID] != nil
	}
	created := v.send(&pb.WatchResponse{Header: v.header(t.Rev), WatchId: id, Created: true})

	ctx, cancel := context.WithCancel(v.call.Context())
	var running sync.WaitGroup
	running.Go(func() { v.announce(ctx, id, t, cmp.Or(req.StartRevision, t.Rev+1)) })
	v.stops[id] = func() { cancel(); running.Wait(); done() }
	return created
}

// announce sends each member that registers from a revision on. It sends no
// deletes, as etcd's client takes every event for a member.
func (v *v3Stream) announce(ctx context.Context, id int64, t *token, from int64) {
	err := v.registry.await(ctx, t, func(t *token) bool {
		resp := &pb.WatchResponse{Header: v.header(t.Rev), WatchId: id}
		for _, m := range t.since(from) {
			resp.Events, from = append(resp.Events, &mvccpb.Event{Kv: keyValue(memberKey(t.ID, m.ID), m.Value, m.Rev)}), m.Rev+1
		}
		return len(resp.Events) > 0 && v.send(resp) != nil
	})
	if ctx.Err() == nil {
		// The client comes back at the same revision, and learns what is wrong.
		_, shown := v.finish("wait", cmp.Or(err, errUnavailable))
		v.call.Abort(status.Error(codes.Unavailable, "etcd_discovery: "+shown.Error()))
	}
}
