// Package streams admits the calls that stream both ways, and gives watches and keep-alives to the
// proxy's own services.
package streams

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// keepAliveHearing is how long a keep-alive stream is read before it is refused
// for want of a leader, so that strict leases learn which holders are trying.
const keepAliveHearing = 200 * time.Millisecond

// An Upstream is the member in use.
type Upstream interface {
	Fault() error
	// RequireLeader returns a context that ends when there is no leader.
	RequireLeader(context.Context) context.Context
}

// Stage passes on only the streams of methods that it does not know.
type Stage struct {
	Upstream Upstream
	// Max bounds Open, which counts the streams.
	Max  int64
	Open *atomic.Int64

	Watch        func(*rpc.Stream, watchproxy.WatchOptions) error
	WatchOptions watchproxy.WatchOptions
	KeepAlive    func(*rpc.Stream, leaseid.Space) error
}

// Concerns takes the Duplex methods.
func (*Stage) Concerns(m *call.Method) bool { return m.Shape == call.Duplex }

// Handle gives the services the rules that earlier stages have put on the call.
func (s *Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if err := s.admit(c.Stream); err != nil {
		return nil, err
	}
	switch c.Method.Path {
	case pb.Watch_Watch_FullMethodName:
		opts := s.WatchOptions
		opts.Namespace, opts.Observer = c.Namespace, c.OnWatch
		return nil, s.Watch(c.Stream, opts)
	case pb.Lease_LeaseKeepAlive_FullMethodName:
		return nil, s.KeepAlive(c.Stream, c.Leases)
	}
	return next(ctx, c)
}

// admit counts a stream against the limit, and ties it to the leader if it asks for that.
func (s *Stage) admit(stream *rpc.Stream) error {
	// A learner refuses every stream, and this proxy has nobody else.
	if upstream.Is(s.Upstream.Fault(), rpctypes.ErrGRPCNotSupportedForLearner) {
		return rpctypes.ErrGRPCNotSupportedForLearner
	}
	var tie *wake.Place
	if upstream.RequiresLeader(stream.Metadata()) {
		leader := s.Upstream.RequireLeader(stream.Context())
		refuse := func() { stream.Abort(rpctypes.ErrGRPCNoLeader) }
		switch {
		case leader.Err() == nil:
			tie = wake.OnDone(leader, refuse)
		case stream.Method() == pb.Lease_LeaseKeepAlive_FullMethodName:
			contain.After(keepAliveHearing, refuse)
		default:
			return rpctypes.ErrGRPCNoLeader
		}
	}
	open := s.Open
	stream.Defer(func(*status.Status) { tie.Leave(); open.Add(-1) })
	if open.Add(1) > s.Max {
		return status.Errorf(codes.ResourceExhausted, "etcd_proxy: the proxy has reached max_streams (%d)", s.Max)
	}
	return nil
}
