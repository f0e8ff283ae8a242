package site

import (
	"context"
	"maps"
	"net"
	"net/http"
	"regexp"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/api"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// beforeServing runs f before the server's first connection is served. That is
// the only time at which a module can reach Caddy's http.Server.
func beforeServing(server *caddyhttp.Server, f func(*http.Server)) {
	var once sync.Once
	server.RegisterConnContext(func(ctx context.Context, _ net.Conn) context.Context {
		if server, ok := ctx.Value(http.ServerContextKey).(*http.Server); ok {
			once.Do(func() { f(server) })
		}
		return ctx
	})
}

// WarnWithoutHTTP2 logs what to do if the server could not serve gRPC.
func (s *Site) WarnWithoutHTTP2(log *zap.Logger) {
	if err := s.RequireHTTP2(); err != nil {
		log.Warn(err.Error())
	}
}

// ServeGRPC is AllowManyStreams, after WarnWithoutHTTP2.
func (s *Site) ServeGRPC(log *zap.Logger) {
	s.WarnWithoutHTTP2(log)
	s.AllowManyStreams()
}

// tokenHeaders are where a caller may put a token, apart from Authorization,
// which Caddy redacts itself.
var tokenHeaders = []string{"Token", "Grpc-Metadata-Token", "Grpc-Metadata-Authorization", "Sec-Websocket-Protocol"}

type hiddenTokenKey struct{}

// HideTokens keeps etcd's token out of Caddy's logs. Caddy copies the headers
// for them before any handler runs, so the token is taken out ahead of Caddy.
// Only etcd_proxy puts it back, so other sites and paths must be left alone.
func (s *Site) HideTokens() {
	beforeServing(s.server, func(server *http.Server) {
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

// holdsToken rules out the other uses of two of tokenHeaders.
func holdsToken(r *http.Request, header string) bool {
	switch header {
	case "Token":
		return rpc.IsGRPC(r)
	case "Sec-Websocket-Protocol":
		return strings.Contains(r.Header.Get(header), "Bearer,")
	}
	return true
}

// tokensOf returns the headers of r that hold an etcd token, or nil.
func tokensOf(r *http.Request) (tokens http.Header) {
	for _, name := range tokenHeaders {
		if values := r.Header[name]; len(values) > 0 && holdsToken(r, name) {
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

// TakeUnhandled reports whether r has run past the last handler, which leaves the response
// empty. The caller must then answer.
func TakeUnhandled(r *http.Request) bool {
	const mark = "unhandled"
	if caddyhttp.GetVar(r.Context(), mark) != true {
		return false
	}
	caddyhttp.SetVar(r.Context(), mark, false)
	return true
}
