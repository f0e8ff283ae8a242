package upstream

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"github.com/caddyetcd/caddy-etcd/internal/descriptors"
)

const (
	// maxPage bounds what is read of an HTTP answer.
	maxPage     = 1 << 20
	peerTimeout = 2 * time.Second
	// connectTimeout is all that a frozen server costs a caller of DialService.
	connectTimeout = 5 * time.Second

	// A stream's window is what etcd can send before it is asked for a message. A wide one
	// keeps a snapshot or a watch flowing over a long link. A narrow one is all that a reply
	// holds here while it waits at a Gate.
	wideWindow   = 1 << 20
	narrowWindow = 64 << 10
)

// A target is an endpoint, and how to secure connections to it.
type target struct {
	endpoint Endpoint
	tls      TLS
	// resolver is nil for the system's.
	resolver *net.Resolver
}

func (t target) authority() string {
	switch {
	case t.endpoint.TLS && t.tls.ServerName != "":
		return t.tls.ServerName
	case t.endpoint.Network == "unix":
		return "localhost"
	}
	return t.endpoint.Address
}

func (t target) dial(ctx context.Context, _ string) (net.Conn, error) {
	dialer := net.Dialer{Resolver: t.resolver}
	return descriptors.Open(func() (net.Conn, error) { return dialer.DialContext(ctx, t.endpoint.Network, t.endpoint.Address) })
}

// credentials secures a connection; see fileCredentials for named.
func (t target) credentials(named *atomic.Bool) credentials.TransportCredentials {
	if t.endpoint.TLS {
		return fileCredentials{credentials.NewTLS(nil), t.tls, named}
	}
	return insecure.NewCredentials()
}

// connect returns a connection that is made on first use. opts must say how it is
// dialled and secured.
func (t target) connect(window int32, opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	// An identity's connection costs etcd nothing while it is quiet. The others show when the member is gone.
	if t.tls.signFor == (Identity{}) {
		opts = append(opts, grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}))
	}
	return grpc.NewClient("passthrough:///etcd", append(opts,
		grpc.WithAuthority(t.authority()),
		grpc.WithIdleTimeout(0),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(16<<20),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	)...)
}

// get fetches a page that has no gRPC equivalent. The body comes with an error status too.
func (t target) get(ctx context.Context, path string, via []string) ([]byte, error) {
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(ctx context.Context, _, addr string) (net.Conn, error) { return t.dial(ctx, addr) },
	}
	scheme := "http"
	if t.endpoint.TLS {
		scheme = "https"
		var err error
		if transport.TLSClientConfig, err = t.tls.Load(); err != nil {
			return nil, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, scheme+"://"+t.authority()+path, nil)
	if err != nil {
		return nil, err
	}
	req.Header[http.CanonicalHeaderKey(ViaKey)] = via
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxPage))
	if resp.StatusCode != http.StatusOK {
		return body, fmt.Errorf("etcd answered %s with %s", path, resp.Status)
	}
	return body, err
}

// DialService connects to a server that is not one of the cluster's members,
// and so may have a public certificate, under its own name. It has proved nothing,
// so no credential may be sent there.
func DialService(e Endpoint, files TLS) (*grpc.ClientConn, error) {
	files.ServerName, files.systemRoots = "", true
	t := target{endpoint: e, tls: files}
	return t.connect(wideWindow, grpc.WithContextDialer(t.dial), grpc.WithTransportCredentials(t.credentials(new(atomic.Bool))),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: connectTimeout}))
}

// A Peer is an entry of the member list that etcd shows at its peer URLs.
type Peer struct {
	ID         uint64   `json:"id"`
	PeerURLs   []string `json:"peerURLs"`
	ClientURLs []string `json:"clientURLs"`
}

// AskPeer returns the member list as the member at a peer URL has it.
func AskPeer(ctx context.Context, peerURL string, files TLS) (peers []Peer, err error) {
	e, err := ParseEndpoint(peerURL, false)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	page, err := target{endpoint: e, tls: files}.get(ctx, "/members", nil)
	if err == nil {
		err = json.Unmarshal(page, &peers)
	}
	if err != nil {
		return nil, fmt.Errorf("asking %s for its members: %w", e, err)
	}
	return peers, nil
}

// Resolver returns one that asks the DNS servers at addresses, or the system's if there are none.
func Resolver(addresses []string) *net.Resolver {
	if len(addresses) == 0 {
		return net.DefaultResolver
	}
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, addresses[rand.N(len(addresses))])
	}}
}
