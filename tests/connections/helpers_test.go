package connections

import (
	"context"
	"crypto/tls"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) {
	// These tests choose their servers themselves.
	if err := os.Unsetenv("CADDY_ETCD_TEST_SERVER"); err != nil {
		panic(err)
	}
	m.Run()
}

func proxied(t *testing.T, options rig.ProxyOptions) *rig.Proxy {
	t.Helper()
	options.Endpoints = []string{rig.StartEtcd(t).Addr}
	return rig.StartProxy(t, options)
}

// A client is a gRPC connection that counts how often it has dialled.
type client struct {
	*grpc.ClientConn
	t     *testing.T
	dials atomic.Int64
}

// dial uses TLS unless config is nil.
func dial(t *testing.T, addr string, config *tls.Config, options ...grpc.DialOption) *client {
	c := &client{t: t}
	options = append(options, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		c.dials.Add(1)
		if filepath.IsAbs(addr) {
			return new(net.Dialer).DialContext(ctx, "unix", addr)
		}
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	}))
	if config != nil {
		options = append(options, grpc.WithTransportCredentials(credentials.NewTLS(config)))
	}
	c.ClientConn = rig.Conn(t, addr, options...)
	return c
}

func (c *client) put(key string) error {
	_, err := pb.NewKVClient(c).Put(rig.Bounded(c.t), &pb.PutRequest{Key: []byte(key)})
	return err
}

func (c *client) watch(ctx context.Context, key string) pb.Watch_WatchClient {
	c.t.Helper()
	stream, err := pb.NewWatchClient(c).Watch(ctx)
	require.NoError(c.t, err)
	require.NoError(c.t, stream.Send(create(key)))
	created, err := stream.Recv()
	require.NoError(c.t, err)
	require.True(c.t, created.Created)
	return stream
}

func create(key string) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte(key)}}}
}

// requireEvent puts a key, and requires the stream to tell of that.
func (c *client) requireEvent(stream pb.Watch_WatchClient, key string) {
	c.t.Helper()
	require.NoError(c.t, c.put(key))
	resp, err := stream.Recv()
	require.NoError(c.t, err)
	require.Len(c.t, resp.Events, 1)
	require.Equal(c.t, key, string(resp.Events[0].Kv.Key))
}

func awaitMetric(t *testing.T, proxy *rig.Proxy, name string, want float64) {
	t.Helper()
	rig.Eventually(t, name+" to settle", func() bool { return proxy.Metric(name) == want })
}
