// Package serving answers gRPC's health service for the proxy. Like etcd's, it knows only the service "".
package serving

import (
	"context"
	"net/http"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// watchInterval is how often a watch of the service looks.
const watchInterval = 250 * time.Millisecond

// Stage passes no call on.
type Stage struct {
	// Fault says why the proxy is not ready.
	Fault func() error
	// Draining reports whether the listener that a request came to is about to close.
	Draining func(*http.Request) bool
	// RequireLeader returns a context that ends when there is no leader.
	RequireLeader func(context.Context) context.Context
}

// Concerns takes the health service.
func (Stage) Concerns(m *call.Method) bool { return m.Of("Health") }

// Handle answers.
func (s Stage) Handle(ctx context.Context, c *call.Call, _ call.Handler) (*call.Reply, error) {
	req, named := c.Message.(*healthpb.HealthCheckRequest)
	switch {
	case !named:
		all := map[string]*healthpb.HealthCheckResponse{"": s.state(c, "")}
		return call.Paged(c.Method, call.Page(&healthpb.HealthListResponse{Statuses: all})), nil
	case c.Method.Shape == call.ServerStream:
		return s.change(ctx, c, req.Service, healthpb.HealthCheckResponse_UNKNOWN)
	case upstream.RequiresLeader(c.Stream.Metadata()) && s.RequireLeader(ctx).Err() != nil:
		// This is how the proxy of a lower tier asks whether there is a leader.
		return nil, rpctypes.ErrGRPCNoLeader
	case req.Service != "":
		return nil, status.Error(codes.NotFound, "unknown service")
	}
	return call.Paged(c.Method, call.Page(s.state(c, ""))), nil
}

// change returns a service's state once that is no longer last.
func (s Stage) change(ctx context.Context, c *call.Call, service string, last healthpb.HealthCheckResponse_ServingStatus) (*call.Reply, error) {
	for {
		if now := s.state(c, service); now.Status != last {
			reply := call.Paged(c.Method, call.Page(now))
			reply.Next = func() (*call.Reply, error) { return s.change(ctx, c, service, now.Status) }
			return reply, nil
		}
		if !wake.Sleep(ctx, watchInterval) {
			return nil, context.Cause(ctx)
		}
	}
}

func (s Stage) state(c *call.Call, service string) *healthpb.HealthCheckResponse {
	state := healthpb.HealthCheckResponse_SERVING
	if service != "" {
		state = healthpb.HealthCheckResponse_SERVICE_UNKNOWN
	} else if s.Fault() != nil || s.Draining(c.HTTP) {
		state = healthpb.HealthCheckResponse_NOT_SERVING
	}
	return &healthpb.HealthCheckResponse{Status: state}
}
