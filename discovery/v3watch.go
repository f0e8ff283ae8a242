package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// silenceLimit is how long a stream may stay open with no watch.
	silenceLimit = 30 * time.Second
	// refusalDelay slows etcd's client, which repeats a refused watch at once.
	refusalDelay = 500 * time.Millisecond
)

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
	silence := contain.After(silenceLimit, func() {
		call.Abort(status.Error(codes.DeadlineExceeded, "etcd_discovery: the stream has no watch"))
	})
	defer silence.Stop()
	for {
		msg, err := call.Recv()
		if errors.Is(err, io.EOF) {
			<-call.Context().Done()
			return context.Cause(call.Context())
		}
		if _, framing := status.FromError(err); !framing {
			// A read fails a moment before the context of a call that was reset ends.
			call.Abort(err)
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
	if cancel := req.GetCancelRequest(); cancel != nil {
		return v.cancel(cancel.WatchId)
	}
	create := req.GetCreateRequest()
	if create == nil {
		return errOutside
	}
	err := v.create(create)
	if !errors.Is(err, errOutside) && !errors.Is(err, errNoToken) && !errors.Is(err, errInvalid) {
		return err
	}
	_, _ = v.finish(v.call.Context(), "wait", err)
	if errors.Is(err, errNoToken) {
		wake.Sleep(v.call.Context(), refusalDelay)
	}
	return v.send(&pb.WatchResponse{
		Header: v.header(0), WatchId: clientv3.InvalidWatchID, Created: true, Canceled: true, CancelReason: "etcd_discovery: " + err.Error(),
	})
}

// cancel is silent about an unknown ID, as etcd is.
func (v *v3Stream) cancel(id int64) error {
	stop := v.stops[id]
	if stop == nil {
		return nil
	}
	stop()
	delete(v.stops, id)
	return v.send(&pb.WatchResponse{Header: v.header(0), WatchId: id, Canceled: true})
}

func (v *v3Stream) create(req *pb.WatchCreateRequest) error {
	if !selectsMembers(req.Key, req.RangeEnd) || slices.Contains(req.Filters, pb.WatchCreateRequest_NOPUT) || req.StartRevision < 0 {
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
	var running contain.Group
	running.Go(func() {
		defer contain.Handle(v.call.Abort)
		v.announce(ctx, id, t, cmp.Or(req.StartRevision, t.Rev+1))
	})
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
	if ctx.Err() != nil {
		return
	}
	shown := errUnavailable
	if errors.Is(err, errNoToken) {
		shown = errNoToken
	} else if err != nil {
		v.explain(err)
	}
	// The client comes back at the same revision, and learns what is wrong.
	v.call.Abort(status.Error(codes.Unavailable, "etcd_discovery: "+shown.Error()))
}
