package serving

import (
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
)

func TestTheServiceFollowsTheProxysReadiness(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var draining atomic.Bool
		client := healthpb.NewHealthClient(new(calltest.Bench).Conn(nil, Stage{
			Fault: func() error { return nil }, Draining: func(*http.Request) bool { return draining.Load() },
		}))
		_, err := client.Check(t.Context(), &healthpb.HealthCheckRequest{Service: "other"})
		require.Equal(t, codes.NotFound, status.Code(err))
		all, err := client.List(t.Context(), &healthpb.HealthListRequest{})
		require.NoError(t, err)
		require.Equal(t, healthpb.HealthCheckResponse_SERVING, all.Statuses[""].Status)

		watch, err := client.Watch(t.Context(), &healthpb.HealthCheckRequest{})
		require.NoError(t, err)
		for _, want := range []healthpb.HealthCheckResponse_ServingStatus{healthpb.HealthCheckResponse_SERVING, healthpb.HealthCheckResponse_NOT_SERVING} {
			got, err := watch.Recv()
			require.NoError(t, err)
			require.Equal(t, want, got.Status)
			draining.Store(true)
		}
	})
}
