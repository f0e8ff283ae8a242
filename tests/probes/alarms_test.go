package probes

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// keepingStatusForRoot relays to etcd, but refuses Status as 3.6.11 does to other users. Without
// pages it passes only gRPC, like the client URL of a member that has --listen-client-http-urls.
func keepingStatusForRoot(t *testing.T, etcd *rig.Etcd, pages bool) (addr string) {
	both := new(http.Protocols)
	both.SetHTTP1(true)
	both.SetUnencryptedHTTP2(true)
	calls := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: rig.NewRelay(t, etcd.Addr).Addr})
	h2c := new(http.Protocols)
	h2c.SetUnencryptedHTTP2(true)
	calls.Transport, calls.FlushInterval, calls.ErrorLog = &http.Transport{Protocols: h2c}, -1, log.New(io.Discard, "", 0)
	site := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: etcd.Addr})
	server := &http.Server{Protocols: both, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == pb.Maintenance_Status_FullMethodName:
			w.Header().Set("Content-Type", "application/grpc")
			w.Header().Set("Grpc-Status", "7")
			w.Header().Set("Grpc-Message", "etcdserver: permission denied")
		case r.ProtoMajor == 2:
			calls.ServeHTTP(w, r)
		case pages:
			site.ServeHTTP(w, r)
		default:
			http.NotFound(w, r)
		}
	})}
	listener, err := net.Listen("tcp", rig.Addr(t))
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return listener.Addr().String()
}

func TestAlarmsShowToAProxyThatIsNotRoot(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4")
	rig.EnableAuth(t, etcd.Client(), "secret", rig.NewUser("mirror", "secret", rig.Read("")))
	root := rig.ClientAs(t, etcd.Addr, "root", "secret")
	start := func(addr string) *rig.Proxy {
		return rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{addr}, Cluster: "username mirror\npassword secret\nmember_sync off"})
	}
	proxies := []*rig.Proxy{start(etcd.Addr), start(keepingStatusForRoot(t, etcd, true))}
	status := func() *clientv3.StatusResponse {
		resp, err := root.Status(rig.Bounded(t), etcd.Addr)
		require.NoError(t, err)
		return resp
	}
	alarm := func(action pb.AlarmRequest_AlarmAction, kind pb.AlarmType) {
		req := &pb.AlarmRequest{Action: action, Alarm: kind, MemberID: status().Header.MemberId}
		rig.Must(t)(pb.NewMaintenanceClient(root.ActiveConnection()).Alarm(rig.Bounded(t), req))
	}
	givesNoReason := rig.EtcdBefore(t, version.V3_5)
	awaitEtcdsAnswer := func(route string, code int) {
		t.Helper()
		want := ask(etcd.Addr, route)
		require.Equal(t, code, want.Code)
		for _, proxy := range proxies {
			rig.Eventually(t, route+" to be as on etcd", func() bool {
				got := ask(proxy.Addr, route)
				return got == want || givesNoReason && got.Code == want.Code
			})
		}
	}

	for range 5 {
		awaitEtcdsAnswer("GET /health", http.StatusOK)
	}
	require.Zero(t, etcd.Metric(`grpc_server_started_total{grpc_method="Alarm"}`), "a health check writes nothing to etcd's log")
	require.Contains(t, proxies[1].Run("status", "--json"), status().Version)

	proxies = append(proxies, start(keepingStatusForRoot(t, etcd, false)))
	alarm(pb.AlarmRequest_ACTIVATE, pb.AlarmType_NOSPACE)
	awaitEtcdsAnswer("GET /health", http.StatusServiceUnavailable)
	awaitEtcdsAnswer("GET /health?exclude=NOSPACE", http.StatusOK)

	proxies = proxies[:2]
	alarm(pb.AlarmRequest_ACTIVATE, pb.AlarmType_CORRUPT)
	awaitEtcdsAnswer("GET /health?exclude=NOSPACE", http.StatusServiceUnavailable)
	awaitEtcdsAnswer("GET /health?exclude=CORRUPT", http.StatusServiceUnavailable)
	alarm(pb.AlarmRequest_DEACTIVATE, pb.AlarmType_CORRUPT)
	alarm(pb.AlarmRequest_DEACTIVATE, pb.AlarmType_NOSPACE)
	awaitEtcdsAnswer("GET /health", http.StatusOK)
}
