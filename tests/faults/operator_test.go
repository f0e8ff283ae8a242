package faults

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestEveryHealthCheckAgreesOnReadiness(t *testing.T) {
	t.Parallel()
	etcd := rig.NewCluster(t, 1, rig.EtcdOptions{})
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints(), NoWait: true})
	health := healthpb.NewHealthClient(rig.Conn(t, proxy.Addr))
	changes, err := health.Watch(rig.Bounded(t), &healthpb.HealthCheckRequest{})
	require.NoError(t, err)

	requireReady := func(ready bool) {
		t.Helper()
		wantCode, wantState, wantMetric := http.StatusServiceUnavailable, healthpb.HealthCheckResponse_NOT_SERVING, 0
		if ready {
			wantCode, wantState, wantMetric = http.StatusOK, healthpb.HealthCheckResponse_SERVING, 1
		}
		change, err := changes.Recv()
		require.NoError(t, err)
		require.Equal(t, wantState, change.Status)
		check, err := health.Check(rig.Bounded(t), &healthpb.HealthCheckRequest{})
		require.NoError(t, err)
		require.Equal(t, wantState, check.Status)

		code, body := proxy.GetSite("/readyz")
		require.Equal(t, wantCode, code)
		require.Equal(t, ready, body == "ok\n", body)
		code, body = proxy.GetSite("/health")
		require.Equal(t, wantCode, code)
		require.Contains(t, body, fmt.Sprintf(`"health":"%t"`, ready))
		code, _ = proxy.GetSite("/livez")
		require.Equal(t, http.StatusOK, code)

		status := statusOf(t, proxy)
		require.Equal(t, ready, status.Ready)
		require.Equal(t, ready, status.Reason == "")
		require.EqualValues(t, wantMetric, proxy.Metric("caddy_etcd_ready"))
		require.Equal(t, !ready, strings.Contains(run(t, "caddy", "etcd", "status", "--address", proxy.Admin), "default is not ready: "))
	}
	requireReady(false)
	etcd.Start()
	requireReady(true)
	etcd.Members[0].Freeze()
	requireReady(false)
	etcd.Members[0].Thaw()
	requireReady(true)
}

func TestStatusMetricsAndCommandReportTheSameState(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	for range 2 {
		f := open(t.Context(), t, rig.Conn(t, proxy.Addr), wholePrefix(0))
		_, err := ask(f.stream, &pb.WatchCreateRequest{Key: []byte("/idle")})
		require.NoError(t, err)
	}
	through := rig.Client(t, proxy.Addr)
	rev := fill(t, through, 9, 0)
	rig.Compact(t, direct, 5)
	_, err := through.Compact(rig.Bounded(t), rev+1)
	require.Error(t, err)
	awaitStatus(t, proxy, "the mirror to be level", func(s proxyStatus) bool {
		return s.Revision == rev && s.CompactRevision == 5 && len(s.Members) == 1
	})

	_, body := proxy.Get("/etcd/status")
	for _, field := range []string{
		`"ready":true`, `"role":"proxy"`, `"revision":10`, `"upstream_revision":10`, `"compact_revision":5`,
		`"watches":4`, `"streams":2`, `"upstream_watches":1`, `"leases":0`, `"name":"m0"`,
	} {
		require.Contains(t, body, field)
	}
	for name, want := range map[string]int{
		"revision": 10, "compact_revision": 5, "watches": 4, "streams": 2, "upstream_watches": 1, "members": 1,
		`role{role="proxy"}`: 1, `rpcs_total{code="OK"}`: 9, `rpcs_total{code="OutOfRange"}`: 1,
	} {
		require.EqualValues(t, want, proxy.Metric("caddy_etcd_"+name), name)
	}
	_, page := proxy.Get("/metrics")
	require.Contains(t, page, `caddy_etcd_lag_revisions{cluster="default"} 0`)
	table := run(t, "caddy", "etcd", "status", "--address", proxy.Admin)
	require.Regexp(t, `(?m)^default +true +proxy +10 +0 +5 +4 +0 +2 +0 +false +-$`, table)
	require.Regexp(t, `(?m)^default +m0 .* false +true +true +true `, table)
	require.Contains(t, proxy.Log(), "the mirror is ready")
}
