package site

import (
	"context"
	"math"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/internal/browser"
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

const forever = 100 * 365 * 24 * time.Hour

// LiftTimeouts exempts a stream from Caddy's idle timeouts: a watcher may say
// nothing for days, and one that reads slowly is handled by catching up. r must
// be the handler's own copy.
func LiftTimeouts(w http.ResponseWriter, r *http.Request) http.ResponseWriter {
	LiftReadTimeout(r)
	if _, writer := caddyhttp.IdleTimeoutsFromContext(r.Context()); writer != nil {
		writer.Override(forever, 0, math.MaxInt32)
	}
	// The wrappers move a deadline twice for each call, to no purpose now.
	if outermost, ok := r.Body.(*caddyhttp.IdleTimeoutReader); ok && r.ProtoMajor == 2 {
		r.Body = outermost.ReadCloser
	}
	if outermost, ok := w.(*caddyhttp.IdleTimeoutWriter); ok {
		return outermost.Unwrap()
	}
	return w
}

// LiftReadTimeout lets a client that is waiting for news say nothing.
func LiftReadTimeout(r *http.Request) {
	if reader, _ := caddyhttp.IdleTimeoutsFromContext(r.Context()); reader != nil {
		reader.Override(forever, 0)
	}
}

// RefuseOtherSites answers 403 if another site's page has made r through a visitor's browser, and
// reports whether it did.
func RefuseOtherSites(w http.ResponseWriter, r *http.Request) bool {
	err := browser.Check(w.Header(), r, hostIsConfigured)
	if err != nil {
		http.Error(w, err.Error(), http.StatusForbidden)
	}
	return err != nil
}

// hostIsConfigured reports whether r's host is in a site's address, or in another host matcher, of its server.
func hostIsConfigured(r *http.Request) bool {
	server, ok := r.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return ok && anyHostMatches(server.Routes, r)
}

func anyHostMatches(routes caddyhttp.RouteList, r *http.Request) bool {
	for _, route := range routes {
		for _, matcher := range slices.Concat(route.MatcherSets...) {
			hosts, ok := matcher.(*caddyhttp.MatchHost)
			if ok && hosts.Match(r) {
				return true
			}
		}
		for _, handler := range route.Handlers {
			subroute, ok := handler.(*caddyhttp.Subroute)
			if ok && anyHostMatches(subroute.Routes, r) {
				return true
			}
		}
	}
	return false
}
