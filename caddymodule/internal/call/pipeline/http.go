package pipeline

import (
	"net/http"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/gateway"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/health"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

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
