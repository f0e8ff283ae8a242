package site

import (
	"context"
	"maps"
	"net"
	"net/http"
	"regexp"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/api"
	"github.com/caddyetcd/caddy-etcd/internal/batchconn"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

const (
	// Go's default of 250 streams is too few for a client that shares one
	// connection. The connection's window is far above a stream's, so that 256
	// streams can be held back before their neighbours notice.
	maxStreamsPerConn = 10_000
	streamWindow      = 256 << 10
	connWindow        = 64 << 20
)

// beforeServing runs f before the server's first connection is served. That is
// the only time at which a module can reach Caddy's http.Server.
func (s *Site) beforeServing(f func(*http.Server)) {
	var once sync.Once
	s.server.RegisterConnContext(func(ctx context.Context, _ net.Conn) context.Context {
		if server, ok := ctx.Value(http.ServerContextKey).(*http.Server); ok {
			once.Do(func() { f(server) })
		}
		return ctx
	})
}

// WarnWithoutHTTP2 logs what to do if the server could not serve gRPC.
func (s *Site) WarnWithoutHTTP2(log *zap.Logger) {
	if !s.Secure() && !slices.Contains(s.server.Protocols, "h2c") {
		log.Warn(`gRPC clients need TLS or h2c; add "servers { protocols h1 h2 h2c }" to the global options`, zap.Strings("listen", s.server.Listen))
	}
}

// ServeGRPC fits the server's HTTP/2 to many long-lived streams.
func (s *Site) ServeGRPC(log *zap.Logger) {
	s.WarnWithoutHTTP2(log)
	s.beforeServing(func(server *http.Server) {
		server.HTTP2 = &http.HTTP2Config{
			MaxConcurrentStreams:          maxStreamsPerConn,
			MaxReceiveBufferPerStream:     streamWindow,
			MaxReceiveBufferPerConnection: connWindow,
		}
		batchconn.Install(server)
	})
}

// tokenHeaders are where a caller may put a token, apart from Authorization,
// which Caddy redacts itself.
var tokenHeaders = []string{"Token", "Grpc-Metadata-Token", "Grpc-Metadata-Authorization"}

type hiddenTokenKey struct{}

// HideTokens keeps etcd's token out of Caddy's logs. Caddy copies the headers
// for them before any handler runs, so the token is taken out ahead of Caddy.
// Only etcd_proxy puts it back, so other sites and paths must be left alone.
func (s *Site) HideTokens() {
	s.beforeServing(func(server *http.Server) {
		next := server.Handler
		server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if hidden := tokensOf(r); hidden != nil && hostOf(r, s.hosts) >= 0 && hostOf(r, s.foreign) < 0 {
				for name := range hidden {
					delete(r.Header, name)
				}
				r = r.WithContext(context.WithValue(r.Context(), hiddenTokenKey{}, hidden))
			}
			next.ServeHTTP(w, r)
		})
	})
}

// gatewayRoute finds the JSON gateway under a prefix that a route will strip.
var gatewayRoute = regexp.MustCompile(`/v3(beta)?/(watch$|(kv|lease|auth|cluster|maintenance|lock|election)/)`)

// tokensOf returns the headers of r that hold an etcd token, or nil.
func tokensOf(r *http.Request) (tokens http.Header) {
	for _, name := range tokenHeaders {
		if values := r.Header[name]; len(values) > 0 && (name != "Token" || rpc.IsGRPC(r)) {
			if tokens == nil {
				tokens = http.Header{}
			}
			tokens[name] = values
		}
	}
	if tokens == nil || gatewayRoute.MatchString(r.URL.Path) {
		return tokens
	}
	if _, ours := api.Classify(r); ours {
		return tokens
	}
	return nil
}

// RestoreTokens puts back what HideTokens took out.
func RestoreTokens(r *http.Request) *http.Request {
	hidden, _ := r.Context().Value(hiddenTokenKey{}).(http.Header)
	maps.Copy(r.Header, hidden)
	return r
}
