package site

import (
	"context"
	"net"
	"net/http"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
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
