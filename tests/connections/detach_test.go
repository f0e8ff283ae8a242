package connections

import (
	"context"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestIdleStreamsHaveNoGoroutine(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{Site: "log\nencode gzip"})
	const clients = 200
	before, lease := proxy.Metric("go_goroutines"), int64(1)
	_, err := pb.NewLeaseClient(dial(t, proxy.Options.Endpoints[0], nil)).LeaseGrant(rig.Bounded(t), &pb.LeaseGrantRequest{ID: lease, TTL: 600})
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(rig.Bounded(t))
	defer cancel()
	for range clients {
		c := dial(t, proxy.Addr, nil)
		c.watch(ctx, "key")
		keepAlives, err := pb.NewLeaseClient(c).LeaseKeepAlive(ctx)
		require.NoError(t, err)
		require.NoError(t, keepAlives.Send(&pb.LeaseKeepAliveRequest{ID: lease}))
		_, err = keepAlives.Recv()
		require.NoError(t, err)
	}
	awaitMetric(t, proxy, "caddy_etcd_connections", clients)
	awaitMetric(t, proxy, "caddy_etcd_detached_streams", 2*clients)
	rig.Eventually(t, "the goroutines to end", func() bool { return proxy.Metric("go_goroutines") < before+clients/2 })

	cancel()
	awaitMetric(t, proxy, "caddy_etcd_detached_streams", 0)
	awaitMetric(t, proxy, "caddy_etcd_watches", 0)
	awaitMetric(t, proxy, `caddy_etcd_rpcs_total{code="Canceled"}`, 2*clients)
	rig.Eventually(t, "each end to be logged", func() bool { return strings.Count(proxy.Log(), "a stream has ended") == 2*clients })
	require.Len(t, regexp.MustCompile(`"handled request".*"uri":"/etcdserverpb`).FindAllString(proxy.Log(), -1), 2*clients)
}

func TestADetachedStreamPassesTheSitesHandlers(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{Site: "header >Via site\n@stranger {\nnot header Pass word\nnot path /readyz\n}\nerror @stranger 403"})
	c := dial(t, proxy.Addr, nil)
	refused, err := pb.NewWatchClient(c).Watch(rig.Bounded(t))
	require.NoError(t, err)
	_, err = refused.Recv()
	require.Equal(t, codes.PermissionDenied, status.Code(err))

	header, err := c.watch(metadata.AppendToOutgoingContext(rig.Bounded(t), "pass", "word"), "key").Header()
	require.NoError(t, err)
	require.Equal(t, []string{"site"}, header.Get("via"))
	awaitMetric(t, proxy, "caddy_etcd_detached_streams", 1)
}

func TestAStreamWhoseBodyIsLimitedStaysInItsHandler(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{Site: "request_body {\nmax_size 1000\n}"})
	c := dial(t, proxy.Addr, nil)
	stream := c.watch(rig.Bounded(t), "key")
	c.requireEvent(stream, "key")
	require.Zero(t, proxy.Metric("caddy_etcd_detached_streams"))
	require.NoError(t, stream.Send(create(strings.Repeat("k", 1000))))
	_, err := stream.Recv()
	require.ErrorContains(t, err, "too large")
}

func TestADetachedStreamEndsAtItsDeadline(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{})
	// The link keeps the client's own reset from arriving.
	link := rig.NewLink(t, proxy.Addr)
	c := dial(t, link.Addr, nil)
	require.NoError(t, c.put("key"))
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	c.watch(ctx, "key")
	link.Cut()
	awaitMetric(t, proxy, `caddy_etcd_rpcs_total{code="DeadlineExceeded"}`, 1)
	awaitMetric(t, proxy, "caddy_etcd_watches", 0)
}

// Another wrapper hides the socket, so the connection is parked as it is without epoll.
func TestStreamsWorkBehindTheProxyProtocolWrapper(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{Global: "servers {\nprotocols h1 h2 h2c\nlistener_wrappers {\nproxy_protocol\ntls\netcd\n}\n}"})
	c := dial(t, proxy.Addr, nil)
	stream := c.watch(rig.Bounded(t), "key")
	c.requireEvent(stream, "key")
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	c.requireEvent(stream, "key")
	require.EqualValues(t, 1, c.dials.Load())
	require.EqualValues(t, 1, proxy.Metric("caddy_etcd_detached_streams"))
}

func TestTheWrapperIsSuggestedOnce(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{GoServer: true})
	c := dial(t, proxy.Addr, nil)
	for range 1010 {
		c.watch(t.Context(), "key")
	}
	require.Equal(t, 1, strings.Count(proxy.Log(), "listener_wrappers { etcd }"))
}

func TestWrongWrappersAreRefused(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{})
	for wrappers, reason := range map[string]string{
		"etcd\ntls":                     `is followed by \"tls\"`,
		"etcd\netcd":                    `put \"etcd\" last, and once`,
		"etcd {\nmax_connections -1\n}": "max_connections",
		"etcd {\nmax_conections 1\n}":   "max_conections",
		"etcd on":                       "on",
	} {
		options := proxy.Options
		options.Global = "servers {\nlistener_wrappers {\n" + wrappers + "\n}\n}"
		require.ErrorContains(t, proxy.Reconfigure(options), reason)
	}
}

func TestConnectionsPastTheLimitAreRefused(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{})
	first := dial(t, proxy.Addr, nil)
	require.NoError(t, first.put("key"))
	proxy.Change(func(o *rig.ProxyOptions) {
		o.Global = "servers {\nprotocols h1 h2 h2c\nlistener_wrappers {\netcd {\nmax_connections 1\n}\n}\n}"
	})
	require.Equal(t, codes.Unavailable, status.Code(dial(t, proxy.Addr, nil).put("key")))
	require.NoError(t, first.put("key"))
	require.True(t, proxy.Ready(), "a health check in HTTP/1.1 is still answered")
	require.Positive(t, proxy.Metric(`caddy_etcd_connections_dropped_total{reason="max_connections"}`))
}
