package upstream

import (
	"context"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

// A member is the connections to one endpoint. The proxy's own traffic and its
// callers' are kept apart, so that a large reply never delays the feed, and so
// that the proxy's credential is never on a connection with a caller's request.
type member struct {
	endpoint Endpoint
	tls      TLS
	// learned is whether only the member list, and not the config, names it.
	learned bool

	own     *ownConn
	callers *grpc.ClientConn

	mu sync.Mutex
	// Invariant: the connections are closed once retired is set and calls is 0.
	calls   int
	retired bool
}

func newMember(e Endpoint, cfg Config, id string) (*member, error) {
	m := &member{endpoint: e, tls: cfg.TLS}
	named := new(atomic.Bool)
	transport := insecure.NewCredentials()
	if e.TLS {
		transport = fileCredentials{credentials.NewTLS(nil), cfg.TLS, named}
	}
	dial := func(stamp viaStamp) (*grpc.ClientConn, error) {
		return grpc.NewClient("passthrough:///etcd",
			grpc.WithAuthority(m.authority()),
			grpc.WithContextDialer(m.dial),
			grpc.WithTransportCredentials(transport),
			grpc.WithPerRPCCredentials(stamp),
			grpc.WithIdleTimeout(0),
			grpc.WithStaticStreamWindowSize(1<<20),
			grpc.WithStaticConnWindowSize(16<<20),
			grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
			grpc.WithConnectParams(grpc.ConnectParams{
				Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
				MinConnectTimeout: 5 * time.Second,
			}),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		)
	}
	own, err := dial(viaStamp{id: id})
	if err != nil {
		return nil, err
	}
	if m.callers, err = dial(viaStamp{id: id, named: named}); err != nil {
		_ = own.Close()
		return nil, err
	}
	m.own = &ownConn{conn: own, user: cfg.Username, password: cfg.Password}
	return m, nil
}

func (m *member) authority() string {
	switch {
	case m.endpoint.TLS && m.tls.ServerName != "":
		return m.tls.ServerName
	case m.endpoint.Network == "unix":
		return "localhost"
	}
	return m.endpoint.Address
}

func (m *member) dial(ctx context.Context, _ string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, m.endpoint.Network, m.endpoint.Address)
}

// acquire keeps the connections open until release, unless they are closing.
func (m *member) acquire() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.retired {
		m.calls++
	}
	return !m.retired
}

func (m *member) release() { m.settle(func() { m.calls-- }) }

// retire lets calls in progress finish, such as a Lock that is still waiting.
func (m *member) retire() { m.settle(func() { m.retired = true }) }

func (m *member) settle(change func()) {
	m.mu.Lock()
	change()
	unused := m.retired && m.calls == 0
	m.mu.Unlock()
	if unused {
		m.close()
	}
}

func (m *member) close() {
	_ = m.own.conn.Close()
	_ = m.callers.Close()
}

// version fetches the member's /version, which has no gRPC equivalent.
func (m *member) version(ctx context.Context, via []string) ([]byte, error) {
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, addr string) (net.Conn, error) { return m.dial(ctx, addr) },
	}
	scheme := "http"
	if m.endpoint.TLS {
		scheme = "https"
		var err error
		if transport.TLSClientConfig, err = m.tls.Load(); err != nil {
			return nil, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, scheme+"://"+m.authority()+"/version", nil)
	if err != nil {
		return nil, err
	}
	req.Header[http.CanonicalHeaderKey(ViaKey)] = via
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("etcd answered /version with %s", resp.Status)
	}
	return io.ReadAll(io.LimitReader(resp.Body, 64<<10))
}
