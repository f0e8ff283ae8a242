package member

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/etcdhttp"
	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// These are the times that etcd allows on its own peer ports.
const (
	peerReadTimeout  = 5 * time.Minute
	peerDrainTimeout = time.Second
)

// A peerPort serves etcd's own peer handler. etcd would do that itself, but has
// no place for a filter of tokens.
type peerPort struct {
	listeners []net.Listener
	server    http.Server
	serving   contain.Group
}

func listenToPeers(addresses []url.URL, files transport.TLSInfo, logger *zap.Logger) (*peerPort, error) {
	files.Logger = logger
	files.HandshakeFailure = func(conn *tls.Conn, err error) {
		logger.Warn("rejected connection on peer endpoint", zap.Stringer("remote-addr", conn.RemoteAddr()), zap.Error(err))
	}
	p := &peerPort{server: http.Server{ReadTimeout: peerReadTimeout, ErrorLog: log.New(io.Discard, "", 0)}}
	for _, address := range addresses {
		listener, err := transport.NewListenerWithOpts(address.Host, address.Scheme,
			transport.WithTLSInfo(&files), transport.WithTimeout(rafthttp.ConnReadTimeout, rafthttp.ConnWriteTimeout))
		if err != nil {
			p.close()
			return nil, err
		}
		p.listeners = append(p.listeners, listener)
	}
	return p, nil
}

func (p *peerPort) serve(etcd *embed.Etcd) {
	p.server.Handler = tokens.FilterPeers(etcdhttp.NewPeerHandler(etcd.GetLogger(), etcd.Server))
	// Serve retries what can be retried, and otherwise returns when it is closed.
	for _, listener := range p.listeners {
		p.serving.Go(func() { _ = p.server.Serve(listener) })
	}
}

func (p *peerPort) close() {
	ctx, cancel := context.WithTimeout(context.Background(), peerDrainTimeout)
	defer cancel()
	if p.server.Shutdown(ctx) != nil {
		_ = p.server.Close()
	}
	// The server does not know the listeners if the member never started.
	for _, listener := range p.listeners {
		_ = listener.Close()
	}
	p.serving.Wait()
}
