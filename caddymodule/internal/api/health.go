package api

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// healthInterval is how often a watch of the health service looks.
	healthInterval = 250 * time.Millisecond
	statusWait     = 2 * time.Second
)

type page func(*Handler, http.ResponseWriter, *http.Request)

var pages = map[string]page{
	"/health":  (*Handler).serveHealth,
	"/readyz":  (*Handler).serveReady,
	"/livez":   func(_ *Handler, w http.ResponseWriter, _ *http.Request) { http.Error(w, "ok", http.StatusOK) },
	"/version": (*Handler).serveVersion,
}

func (h *Handler) servePage(w http.ResponseWriter, r *http.Request, serve page) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "Method Not Allowed", http.StatusMethodNotAllowed)
		return
	}
	serve(h, w, r)
}

func (h *Handler) serveReady(w http.ResponseWriter, _ *http.Request) {
	if fault := h.cluster.Fault(); fault != nil {
		http.Error(w, fault.Error(), http.StatusServiceUnavailable)
		return
	}
	http.Error(w, "ok", http.StatusOK)
}

// serveHealth answers in etcd's format, which has a string for a boolean.
func (h *Handler) serveHealth(w http.ResponseWriter, _ *http.Request) {
	var body struct {
		Health string `json:"health"`
		Reason string `json:"reason"`
	}
	fault := h.cluster.Fault()
	body.Health = strconv.FormatBool(fault == nil)
	w.Header().Set("Content-Type", "application/json")
	if fault != nil {
		body.Reason = fault.Error()
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(body)
}

func (h *Handler) serveVersion(w http.ResponseWriter, r *http.Request) {
	via := r.Header.Values(upstream.ViaKey)
	if h.cluster.Upstream.Looped(via) {
		http.Error(w, status.Convert(errLoop).Message(), http.StatusLoopDetected)
		return
	}
	body, err := h.cluster.Upstream.Version(r.Context(), via)
	if err != nil && h.cluster.Upstream.Fault() == nil {
		body, err = h.versionFromStatus(r.Context())
	}
	if err != nil {
		http.Error(w, fmt.Sprintf("etcd_proxy: cannot get etcd's version: %s", status.Convert(err).Message()), http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body)
}

// versionFromStatus is for an upstream with no /version, such as grpc-proxy.
// Vault and Patroni do not start without one.
func (h *Handler) versionFromStatus(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, statusWait)
	defer cancel()
	resp, err := pb.NewMaintenanceClient(h.cluster.Upstream.Own()).Status(ctx, &pb.StatusRequest{})
	if err != nil {
		return nil, err
	}
	// Before 3.6, etcd has no storage version, and its page no such field.
	return json.Marshal(struct {
		Server  string `json:"etcdserver"`
		Cluster string `json:"etcdcluster"`
		Storage string `json:"storage,omitempty"`
	}{resp.Version, version.Cluster(resp.Version) + ".0", resp.StorageVersion})
}

// health is gRPC's health service. Like etcd's, it knows only the service "".
func (h *Handler) health(call *rpc.Stream) error {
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
			return h.serving(""), nil
		})
	case healthpb.Health_List_FullMethodName:
		return rpc.Unary(call, func(context.Context, *healthpb.HealthListRequest) (*healthpb.HealthListResponse, error) {
			return &healthpb.HealthListResponse{Statuses: map[string]*healthpb.HealthCheckResponse{"": h.serving("")}}, nil
		})
	}
	var req healthpb.HealthCheckRequest
	if err := call.RecvOnlyInto(&req); err != nil {
		return err
	}
	for last := healthpb.HealthCheckResponse_UNKNOWN; ; {
		if now := h.serving(req.Service); now.Status != last {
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

func (h *Handler) serving(service string) *healthpb.HealthCheckResponse {
	state := healthpb.HealthCheckResponse_SERVING
	if service != "" {
		state = healthpb.HealthCheckResponse_SERVICE_UNKNOWN
	} else if h.cluster.Fault() != nil {
		state = healthpb.HealthCheckResponse_NOT_SERVING
	}
	return &healthpb.HealthCheckResponse{Status: state}
}
