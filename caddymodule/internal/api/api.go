// Package api is the etcd v3 API as one handler offers it. It decides for each
// call whether the proxy answers, etcd answers, or the call is refused.
package api

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// Options are one handler's settings.
type Options struct {
	watchproxy.WatchOptions
	ReadOnly    bool
	MirrorReads bool

	// Advertise gives the client URLs in MemberList. If it gives none they are the
	// address that the client used, or with AdvertiseMembers, etcd's own.
	Advertise        func() []string
	AdvertiseMembers bool

	MaxRequestSize int
	// MaxInFlight bounds the bytes of all large requests and replies in memory.
	MaxInFlight int64
	// MaxStreams bounds Streams, the count of watch and keep-alive streams.
	MaxStreams int64
	Streams    *atomic.Int64

	// Draining reports whether the listener that a request came to is about to close.
	Draining func(*http.Request) bool
	// Finished is told of every call. Methods that etcd lacks are "other".
	Finished func(method string, code codes.Code)
	Log      *zap.Logger
}

// A Handler serves the requests that Classify claims.
type Handler struct {
	cluster *cluster.Cluster
	opts    Options
	// inFlight leaves out the replies of watch and keep-alive streams, whose queues have their own bounds.
	inFlight *budget.Budget
	gateway  func() (http.Handler, error)
	release  releaseCache
	// countEnd tells Finished of a call. It is by short name, so that a stream keeps no function of its own.
	countEnd map[string]func(*status.Status)
}

// New returns a handler for c.
func New(c *cluster.Cluster, opts Options) *Handler {
	h := &Handler{cluster: c, opts: opts, countEnd: map[string]func(*status.Status){}}
	for _, m := range append(slices.Collect(maps.Values(methods)), unknownMethod) {
		h.countEnd[m.name] = func(st *status.Status) { opts.Finished(m.name, st.Code()) }
	}
	h.inFlight = budget.New(opts.MaxInFlight, status.Errorf(codes.ResourceExhausted,
		"etcd_proxy: large messages in flight have reached max_in_flight_size (%d bytes)", opts.MaxInFlight))
	h.gateway = sync.OnceValues(h.newGateway)
	return h
}

// Classify says what shape of call r is, if it is part of etcd's API.
func Classify(r *http.Request) (Shape, bool) {
	if rpc.IsGRPC(r) {
		m, ok := lookup(r.URL.Path)
		return m.shape, ok
	}
	if path, ok := gatewayPath(r.URL.Path); ok {
		if streamsBothWays(path) {
			return Duplex, true
		}
		return Unary, true
	}
	_, ok := pages[r.URL.Path]
	return Unary, ok
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if rpc.IsGRPC(r) {
		rpc.Serve(w, r, h.opts.MaxRequestSize, func(call *rpc.Stream) error { return h.serve(call, r) })
	} else if page, ok := pages[r.URL.Path]; ok {
		h.servePage(w, r, page)
	} else if opensWebSocket(r) {
		h.serveWebSocket(w, r)
	} else {
		h.serveGateway(w, r)
	}
}

// Detaches reports whether r is a call that ServeDetached can take.
func Detaches(r *http.Request) bool {
	return rpc.IsGRPC(r) && (r.URL.Path == pb.Watch_Watch_FullMethodName || r.URL.Path == pb.Lease_LeaseKeepAlive_FullMethodName)
}

// ServeDetached starts a call, which goes on after it has returned.
func (h *Handler) ServeDetached(w http.ResponseWriter, r *http.Request, d rpc.Detachment) {
	d.Values = upstream.KeepIdentity(r.Context())
	rpc.ServeDetached(w, r, h.opts.MaxRequestSize, d, func(call *rpc.Stream) error { return h.serve(call, r) })
}

// keepAliveHearing is how long a keep-alive stream is read before it is refused
// for want of a leader, so that strict leases learn which holders are trying.
const keepAliveHearing = 200 * time.Millisecond

var errLoop = status.Error(codes.FailedPrecondition, "etcd_proxy: the request came from this proxy; one of its endpoints is its own address")

// serve answers a call, whichever protocol r brought it in.
func (h *Handler) serve(call *rpc.Stream, r *http.Request) error {
	m, _ := lookup(call.Method())
	call.Defer(h.countEnd[m.name])

	if h.cluster.Upstream.Looped(call.Metadata()[upstream.ViaKey]) {
		return errLoop
	}
	if err := h.permit(call.Method()); err != nil {
		return err
	}
	call.LimitRequests(h.inFlight)
	if m.shape == Duplex {
		if err := h.admitStream(call); err != nil {
			return err
		}
	}
	return h.route(call, m, r)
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

func (h *Handler) route(call *rpc.Stream, m method, r *http.Request) error {
	switch name := call.Method(); {
	case name == pb.Watch_Watch_FullMethodName:
		return h.cluster.Watches.Watch(call, h.opts.WatchOptions)
	case name == pb.Lease_LeaseKeepAlive_FullMethodName:
		return h.cluster.Leases.KeepAlive(call)
	case name == pb.KV_Range_FullMethodName && h.opts.MirrorReads:
		return h.rangeFromMirror(call, m)
	case name == pb.Cluster_MemberList_FullMethodName && !h.opts.AdvertiseMembers:
		return h.memberList(call, r)
	case strings.HasPrefix(name, healthService):
		return h.health(call, r)
	case takesTurns(name):
		return h.forwardInTurn(call, m, r)
	}
	return h.forward(call, m, h.filterFor(call, m))
}

// filterFor returns what the handler's options and the lease service do to a forwarded call.
func (h *Handler) filterFor(call *rpc.Stream, m method) filter {
	if h.opts.Namespace != "" || h.opts.ReadOnly {
		return h.confine(call, m).around(h.leaseFilter(call))
	}
	return h.leaseFilter(call)
}
