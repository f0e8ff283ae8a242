// Package pipeline is etcd's API as one handler offers it. It composes the stages, and takes each
// call through them, whether that has come by gRPC, as JSON or on a WebSocket.
package pipeline

import (
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/forward"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/gateway"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/health"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// Options are one handler's settings.
type Options struct {
	Namespace keyspace.Namespace
	ReadOnly  bool
	// Limited is whether any client has a limit, and LimitsUsers whether that can depend on its user.
	Limited, LimitsUsers bool
	// Quota bounds the keys and values in the namespace, unless it is 0.
	Quota int64
	// AuditLog, unless nil, gets the calls that could change the cluster, or with AuditAll every call.
	AuditLog *zap.Logger
	AuditAll bool

	// LoginReuse is how long a repeated login may get the same token, or 0.
	LoginReuse time.Duration

	MirrorReads bool
	// StaleReads is how long after etcd is lost the mirror answers serializable reads.
	StaleReads time.Duration
	// Advertise gives the client URLs in MemberList. If it is nil they are etcd's own.
	Advertise func() []string
	Watches   watchproxy.WatchOptions

	MaxRequestSize int
	// MaxInFlight bounds the bytes of all large requests and replies in memory. It leaves out the
	// replies of watch and keep-alive streams, whose queues have their own bounds.
	MaxInFlight int64
	// MaxStreams bounds Streams, the count of watch and keep-alive streams.
	MaxStreams int64
	Streams    *atomic.Int64
	// Moving stands for the handler in the connections that have its streams.
	Moving *moving.Handler

	// Origin says where a request comes from, and Named is told who its client is.
	Origin func(*http.Request) call.Origin
	Named  func(*http.Request, account.Name)
	// Draining reports whether the listener that a request came to is about to close.
	Draining func(*http.Request) bool
	// Finished is told of every call. Methods that etcd lacks are "other".
	Finished func(method string, code codes.Code)
	Log      *zap.Logger
}

// A Pipeline is one handler's.
type Pipeline struct {
	opts     Options
	inFlight *budget.Budget
	handlers map[*call.Method]call.Handler
	gateway  *gateway.Gateway
	pages    health.Handler
}

// New composes the stages for each method.
func New(c *cluster.Cluster, shared *Shared, opts Options) *Pipeline {
	p := &Pipeline{opts: opts, handlers: map[*call.Method]call.Handler{}, pages: health.Handler{Cluster: c, Draining: opts.Draining}}
	p.inFlight = budget.New(opts.MaxInFlight, status.Errorf(codes.ResourceExhausted,
		"etcd_proxy: large messages in flight have reached max_in_flight_size (%d bytes)", opts.MaxInFlight))
	p.gateway = gateway.New(gateway.Options{
		Serve: p.serve, MaxRequestSize: opts.MaxRequestSize, InFlight: p.inFlight, ReleaseBefore: c.Upstream.ReleaseBefore,
	})
	list := stages(c, shared, opts)
	for _, m := range call.All {
		p.handlers[m] = call.Chain(m, list, forward.To(c.Upstream))
	}
	return p
}

// serve answers a call, whichever protocol r brought it in.
func (p *Pipeline) serve(stream *rpc.Stream, r *http.Request) error {
	c := call.New(stream, r, p.opts.Origin(r), p.inFlight)
	defer c.Close()
	reply, err := p.handlers[c.Method](stream.Context(), c)
	if err != nil {
		return err
	}
	return c.Send(reply)
}

// Classify says what shape of call r is, if it is part of etcd's API.
func Classify(r *http.Request) (call.Shape, bool) {
	if rpc.IsGRPC(r) {
		m, ok := call.Lookup(r.URL.Path)
		return m.Shape, ok
	}
	duplex, ok := gateway.Takes(r)
	if duplex {
		return call.Duplex, true
	}
	return call.Unary, ok || health.IsPage(r)
}

// ServeHTTP serves the requests that Classify claims.
func (p *Pipeline) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch {
	case rpc.IsGRPC(r):
		rpc.Serve(w, r, p.opts.MaxRequestSize, func(stream *rpc.Stream) error { return p.serve(stream, r) })
	case health.IsPage(r):
		p.pages.ServeHTTP(w, r)
	default:
		p.gateway.ServeHTTP(w, r)
	}
}

// Detaches reports whether r is a call that ServeDetached can take.
func Detaches(r *http.Request) bool {
	return rpc.IsGRPC(r) && (r.URL.Path == pb.Watch_Watch_FullMethodName || r.URL.Path == pb.Lease_LeaseKeepAlive_FullMethodName)
}

// ServeDetached starts a call, which goes on after it has returned.
func (p *Pipeline) ServeDetached(w http.ResponseWriter, r *http.Request, d rpc.Detachment) {
	d.Values = upstream.KeepIdentity(r.Context())
	rpc.ServeDetached(w, r, p.opts.MaxRequestSize, d, func(stream *rpc.Stream) error { return p.serve(stream, r) })
}

// NotFound answers a request that no handler has taken, as etcd does. Caddy would answer 200.
func NotFound(w http.ResponseWriter, r *http.Request) {
	if !rpc.IsGRPC(r) {
		http.NotFound(w, r)
		return
	}
	rpc.Serve(w, r, 0, func(*rpc.Stream) error {
		service, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
		return status.Errorf(codes.Unimplemented, "unknown service %s", service)
	})
}
