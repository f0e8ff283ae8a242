package dropin

import (
	"bytes"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestWhatTheProxyDoesNotServeIsNeverAnEmptySuccess(t *testing.T) {
	etcd := newCluster(t, 1).Members[0]
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	paths := []string{"/metrics", "/v3alpha/kv/put", "/v2/keys", "/readyz/unknown", "/"}
	for _, path := range paths {
		code, _ := proxy.GetSite(path)
		require.Equal(t, http.StatusNotFound, code, path)
	}
	call := func(addr, method string) *status.Status {
		return status.Convert(rig.Conn(t, addr).Invoke(rig.Bounded(t), method, &pb.StatusRequest{}, &pb.StatusResponse{}))
	}
	const unknownService = "/grpc.reflection.v9.Reflection/List"
	require.Equal(t, call(etcd.Addr, unknownService).String(), call(proxy.Addr, unknownService).String())
	require.Equal(t, codes.Unimplemented, call(proxy.Addr, "/etcdserverpb.KV/Unknown").Code())

	options := proxy.Options
	options.Site = "respond /empty 200\nrespond later 403"
	require.NoError(t, proxy.Reconfigure(options))
	for _, path := range paths {
		_, body := proxy.GetSite(path)
		require.Equal(t, "later", body, path)
	}
	require.Equal(t, codes.PermissionDenied, call(proxy.Addr, unknownService).Code())
	code, body := proxy.GetSite("/empty")
	require.Equal(t, http.StatusOK, code, "a later handler may give an empty 200 of its own")
	require.Empty(t, body)
}

func TestMetadataThatOnlyGRPCsClientMindsIsServed(t *testing.T) {
	etcd := newCluster(t, 1).Members[0]
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	h2c := &http.Transport{Protocols: new(http.Protocols)}
	h2c.Protocols.SetUnencryptedHTTP2(true)
	defer h2c.CloseIdleConnections()
	rangeOfA := []byte{0, 0, 0, 0, 3, 0x0a, 1, 'a'}

	for name, value := range map[string]string{"X-Owner": "Zoë", "X-Columns": "a\tb", "X-Odd!name": "1"} {
		for _, addr := range []string{etcd.Addr, proxy.Addr} {
			req, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodPost, "http://"+addr+pb.KV_Range_FullMethodName, bytes.NewReader(rangeOfA))
			require.NoError(t, err)
			req.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}, name: {value}}
			resp, err := h2c.RoundTrip(req)
			require.NoError(t, err)
			_, err = io.Copy(io.Discard, resp.Body)
			require.NoError(t, err)
			require.NoError(t, resp.Body.Close())
			require.Equal(t, "0", resp.Trailer.Get("Grpc-Status"), "%s at %s: %v", name, addr, resp.Header)
		}
	}
}

func TestADrainingProxyIsNotReadyAndStillServes(t *testing.T) {
	etcd := newCluster(t, 1).Members[0]
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Global: "shutdown_delay 5s"})
	changes, err := healthpb.NewHealthClient(rig.Conn(t, proxy.Addr)).Watch(rig.Bounded(t), &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	requireNext := func(want healthpb.HealthCheckResponse_ServingStatus) {
		change, err := changes.Recv()
		require.NoError(t, err)
		require.Equal(t, want, change.Status)
	}
	requireNext(healthpb.HealthCheckResponse_SERVING)
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	stopped := make(chan error, 1)
	go func() { stopped <- proxy.Stop() }()

	awaitPage(t, "http://"+proxy.Addr+"/readyz", nil, http.StatusServiceUnavailable, "[-]shutdown failed")
	for path, want := range map[string]int{"/health": http.StatusServiceUnavailable, "/livez": http.StatusOK} {
		code, _ := proxy.GetSite(path)
		require.Equal(t, want, code, path)
	}
	requireNext(healthpb.HealthCheckResponse_NOT_SERVING)
	rig.Put(t, rig.Client(t, proxy.Addr), "a", "1")
	require.NoError(t, <-stopped)
}
