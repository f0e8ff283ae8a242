package api

import (
	"cmp"
	"errors"
	"net/http"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// keepAliveHearing is how long a keep-alive stream is read before it is refused
// for want of a leader, so that strict leases learn which holders are trying.
const keepAliveHearing = 200 * time.Millisecond

var errLoop = status.Error(codes.FailedPrecondition, "etcd_proxy: the request came from this proxy; one of its endpoints is its own address")

// serve answers a call, whichever protocol r brought it in.
func (h *Handler) serve(call *rpc.Stream, r *http.Request) error {
	op := h.begin(call, r)
	if !rpc.IsGRPC(r) {
		op.json = r
	}
	if h.cluster.Upstream.Looped(call.Metadata()[upstream.ViaKey]) {
		return errLoop
	}
	call.LimitRequests(h.inFlight)
	if strings.HasPrefix(call.Method(), healthService) {
		return h.health(call, r)
	}
	if op.method.shape != Duplex {
		defer op.decoded.Release()
		if err := h.read(op); err != nil {
			return err
		}
	}
	if ok, err := h.admit(op, r); !ok {
		return err
	}
	if op.method.shape != Duplex {
		if err := h.decode(op); err != nil {
			return err
		}
	}
	if err := h.permit(op); err != nil {
		return err
	}
	if op.method.shape == Duplex {
		return h.serveStream(op)
	}
	err := h.serveRequest(op, r)
	if op.unproven != nil {
		op.unproven.answered(err)
	}
	return err
}

// begin ties a call to its client's account, and sees to it that its end is counted and audited.
func (h *Handler) begin(call *rpc.Stream, r *http.Request) *operation {
	m, _ := lookup(call.Method())
	op := &operation{call: call, method: m, began: time.Now(), decoded: h.inFlight.Claim(), writes: changesCluster(call.Method())}
	call.Defer(h.countEnd[m.name])

	from := h.opts.Origin(r)
	name, unproven := h.nameOf(op, r, from)
	op.client, op.unproven = h.cluster.Clients.Open(call, name, from.Entrance, kindOf(call.Method(), m.shape)), unproven
	h.opts.Named(r, name)
	if h.opts.Audit == AuditAll || h.opts.Audit == AuditWrites && (op.writes || m.shape == Unary) {
		op.record = &record{remoteIP: from.IP, floor: h.cluster.Mirror.Floor()}
		call.Defer(func(st *status.Status) { h.audit(op, st) })
	}
	return op
}

func (h *Handler) serveStream(op *operation) error {
	if err := h.admitStream(op.call); err != nil {
		return err
	}
	switch op.call.Method() {
	case pb.Watch_Watch_FullMethodName:
		opts := h.opts.WatchOptions
		if op.record != nil {
			opts.Observer = op.record
		} else if op.unproven != nil {
			opts.Observer = op.unproven
		}
		return h.cluster.Watches.Watch(op.call, opts)
	case pb.Lease_LeaseKeepAlive_FullMethodName:
		return h.cluster.Leases.KeepAlive(op.call)
	}
	return h.forward(op, nil)
}

// admitStream counts a stream against the limit, and ties it to the leader if it asks for that.
func (h *Handler) admitStream(call *rpc.Stream) error {
	// A learner refuses every stream, and this proxy has nobody else.
	if learnerFault(h.cluster) != nil {
		return rpctypes.ErrGRPCNotSupportedForLearner
	}
	var tie *wake.Place
	if upstream.RequiresLeader(call.Metadata()) {
		leader := h.cluster.Upstream.RequireLeader(call.Context())
		refuse := func() { call.Abort(rpctypes.ErrGRPCNoLeader) }
		switch {
		case leader.Err() == nil:
			tie = wake.OnDone(leader, refuse)
		case call.Method() == pb.Lease_LeaseKeepAlive_FullMethodName:
			contain.After(keepAliveHearing, refuse)
		default:
			return rpctypes.ErrGRPCNoLeader
		}
	}
	streams := h.opts.Streams
	call.Defer(func(*status.Status) { tie.Leave(); streams.Add(-1) })
	if streams.Add(1) > h.opts.MaxStreams {
		return status.Errorf(codes.ResourceExhausted, "etcd_proxy: the proxy has reached max_streams (%d)", h.opts.MaxStreams)
	}
	return nil
}

// serveRequest answers a call that has one request.
func (h *Handler) serveRequest(op *operation, r *http.Request) error {
	if h.quota != nil && op.writes {
		reserved, err := h.quota.reserve(op.call.Context(), op.message)
		if errors.Is(err, rpctypes.ErrGRPCNoSpace) {
			op.client.RefuseForQuota()
			err = cmp.Or(h.unauthenticated(op), err)
		}
		if err != nil {
			return err
		}
		defer func() { h.quota.settle(reservation{reserved, op.revision}) }()
	}
	h.noteHeat(op)
	if len(op.request) > budget.Small {
		dropValues(op.message)
	}
	if op.method.shape == Unary && !takesLock(op.message) {
		defer h.time(op)
	}

	if turn := h.turnInRound(op, r); turn > 0 {
		return h.forwardInRound(op, turn)
	}
	switch name := op.call.Method(); {
	case asksOnlyPermission(op.message):
		return h.forward(op, h.filterFor(op))
	case name == pb.KV_Range_FullMethodName && h.opts.MirrorReads:
		return h.rangeFromMirror(op)
	case name == pb.Cluster_MemberList_FullMethodName && !h.opts.AdvertiseMembers:
		return h.memberList(op, r)
	case takesTurns(name):
		return h.forwardInTurn(op, r)
	case op.record != nil && op.writes && op.method.shape == Unary && !takesLock(op.message):
		return h.forwardAudited(op)
	}
	return h.forward(op, h.filterFor(op))
}

// asksOnlyPermission reports whether req is a lower tier's question about a caller's rights. That
// tier relies on the answer being etcd's, and new.
func asksOnlyPermission(req proto.Message) bool {
	switch req := req.(type) {
	case *pb.RangeRequest:
		return req.Revision == upstream.ImpossibleRevision
	case *pb.HashKVRequest:
		return req.Revision == upstream.ImpossibleRevision
	}
	return false
}

// time records how long a call that has been answered took, and starts the clock on its events.
func (h *Handler) time(op *operation) {
	h.cluster.Meters.Calls.WithLabelValues(op.method.name).Observe(time.Since(op.began).Seconds())
	if op.writes && op.revision > 0 && strings.HasPrefix(op.call.Method(), kvService) {
		h.cluster.Meters.Wrote(op.revision, op.began)
	}
}
