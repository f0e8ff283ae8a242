package rig

import (
	"context"
	"crypto/tls"
	"net"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// Client returns a silent etcd client. It connects on first use.
func Client(tb TB, endpoints ...string) *clientv3.Client {
	tb.Helper()
	return tlsClient(tb, nil, endpoints)
}

func tlsClient(tb TB, config *tls.Config, endpoints []string) *clientv3.Client {
	tb.Helper()
	return ClientWith(tb, clientv3.Config{Endpoints: endpoints, TLS: config})
}

// ClientAs returns a client that has logged in.
func ClientAs(tb TB, addr, user, password string) *clientv3.Client {
	tb.Helper()
	return ClientWith(tb, clientv3.Config{Endpoints: []string{addr}, Username: user, Password: password})
}

// ClientWith is Client for a caller that needs other settings.
func ClientWith(tb TB, config clientv3.Config) *clientv3.Client {
	tb.Helper()
	config.Logger = zap.NewNop()
	client, err := clientv3.New(config)
	if err != nil {
		tb.Fatalf("client for %v: %v", config.Endpoints, err)
	}
	tb.Cleanup(func() { _ = client.Close() })
	return client
}

// Conn returns a gRPC connection, without TLS unless an option adds it. It
// connects on first use.
func Conn(tb TB, addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	tb.Helper()
	defaults := []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy()}
	conn, err := grpc.NewClient("passthrough:///"+addr, append(defaults, opts...)...)
	if err != nil {
		tb.Fatalf("connection to %s: %v", addr, err)
	}
	tb.Cleanup(func() { _ = conn.Close() })
	return conn
}

// From has a connection come from another loopback address than 127.0.0.1, which needs Linux.
func From(ip net.IP) grpc.DialOption {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: ip}}
	return grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		return dialer.DialContext(ctx, "tcp", addr)
	})
}
