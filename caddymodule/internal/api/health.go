package api

import (
	"context"
	"net/http"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// healthInterval is how often a watch of the health service looks.
const healthInterval = 250 * time.Millisecond

// health is gRPC's health service. Like etcd's, it knows only the service "".
func (h *Handler) health(call *rpc.Stream, r *http.Request) error {
	switch call.Method() {
	case healthpb.Health_Check_FullMethodName:
		return rpc.Unary(call, func(ctx context.Context, req *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
			// This is how the proxy of a lower tier asks whether there is a leader.
			if upstream.RequiresLeader(call.Metadata()) && h.cluster.Upstream.RequireLeader(ctx).Err() != nil {
				return nil, rpctypes.ErrGRPCNoLeader
			}
			if req.Service != "" {
				return nil, status.Error(codes.NotFound, "unknown service")
			}
			return h.serving(r, ""), nil
		})
	case healthpb.Health_List_FullMethodName:
		return rpc.Unary(call, func(context.Context, *healthpb.HealthListRequest) (*healthpb.HealthListResponse, error) {
			return &healthpb.HealthListResponse{Statuses: map[string]*healthpb.HealthCheckResponse{"": h.serving(r, "")}}, nil
		})
	}
	var req healthpb.HealthCheckRequest
	if err := call.RecvOnlyInto(&req); err != nil {
		return err
	}
	for last := healthpb.HealthCheckResponse_UNKNOWN; ; {
		if now := h.serving(r, req.Service); now.Status != last {
			if err := call.Send(now); err != nil {
				return err
			}
			if err := call.Flush(); err != nil {
				return err
			}
			last = now.Status
		}
		if !wake.Sleep(call.Context(), healthInterval) {
			return context.Cause(call.Context())
		}
	}
}

func (h *Handler) serving(r *http.Request, service string) *healthpb.HealthCheckResponse {
	state := healthpb.HealthCheckResponse_SERVING
	if service != "" {
		state = healthpb.HealthCheckResponse_SERVICE_UNKNOWN
	} else if h.cluster.Fault() != nil || h.opts.Draining(r) {
		state = healthpb.HealthCheckResponse_NOT_SERVING
	}
	return &healthpb.HealthCheckResponse{Status: state}
}
