package site

import (
	"context"
	"net"
	"net/http"
	"sync"

	"github.com/caddyserver/caddy/v2"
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

// ClientIP returns the client's address, as the server's trusted proxies have passed it on. A
// client of a Unix socket has none.
func ClientIP(r *http.Request) string {
	ip, _ := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	return ip
}

// OriginalPath returns r's path from before any rewrite.
func OriginalPath(r *http.Request) string {
	return r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request).URL.Path
}

// User returns whom one of Caddy's handlers has authenticated, if anyone.
func User(r *http.Request) string {
	user, _ := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).GetString("http.auth.user.id")
	return user
}
