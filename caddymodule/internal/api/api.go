// Package api is the etcd v3 API as one handler offers it. It decides for each
// call whether the proxy answers, etcd answers, or the call is refused.
package api

import (
	"maps"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/coreos/go-semver/semver"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/gateway"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// Options are one handler's settings.
type Options struct {
	watchproxy.WatchOptions
	ReadOnly    bool
	MirrorReads bool
	// StaleReads is how long after etcd is lost the mirror answers serializable reads.
	StaleReads time.Duration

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

	// Quota bounds the keys and values in the namespace, unless it is 0.
	Quota    int64
	Audit    AuditLevel
	AuditLog *zap.Logger

	// Origin says where a request comes from, and Named is told who its client is.
	Origin func(*http.Request) Origin
	Named  func(*http.Request, account.Name)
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
	gateway  *gateway.Gateway
	release  releaseCache
	// quota is nil if there is none.
	quota *quota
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
	if opts.Quota > 0 {
		h.quota = &quota{mirror: c.Mirror, prefix: string(opts.Namespace), limit: opts.Quota}
	}
	h.gateway = gateway.New(gateway.Options{
		Serve: h.serve, MaxRequestSize: opts.MaxRequestSize, InFlight: h.inFlight,
		ReleaseBefore: func(release semver.Version) bool { return h.release.before(c.Upstream, release) },
	})
	return h
}

// Classify says what shape of call r is, if it is part of etcd's API.
func Classify(r *http.Request) (Shape, bool) {
	if rpc.IsGRPC(r) {
		m, ok := lookup(r.URL.Path)
		return m.shape, ok
	}
	if duplex, ok := gateway.Takes(r); ok {
		if duplex {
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
	} else {
		h.gateway.ServeHTTP(w, r)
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
