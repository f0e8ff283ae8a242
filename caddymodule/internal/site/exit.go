package site

import (
	"context"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

var (
	errExiting = status.Error(codes.Unavailable, "etcd_proxy: the proxy is shutting down")

	// exiting ends when Caddy starts to exit, which would wait for open streams.
	exiting, exit = context.WithCancelCause(context.Background())
)

// Exiting returns a context that ends when Caddy starts to exit.
func Exiting() context.Context { return exiting }

// Draining reports whether r came to a server that is in its shutdown_delay. The server of a call
// that has outlived a reload is not told of an exit.
func Draining(r *http.Request) bool {
	shuttingDown, _ := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).Get("http.shutting_down")
	return shuttingDown == true || caddy.Exiting()
}

// hookExit has an exit end the plugin's streams, and wait for the connections of the listener
// wrapper, of which net/http knows nothing. Those may be left from an earlier config.
func hookExit(server *caddyhttp.Server) {
	server.RegisterOnShutdown(func() {
		if caddy.Exiting() {
			exit(errExiting)
		}
	})
	server.RegisterOnStop(func(grace context.Context) error {
		if !caddy.Exiting() {
			return nil
		}
		// An exit that comes during a reload first stops the old config, while the new one listens.
		remaining := slices.DeleteFunc(allHolders(), func(h holder) bool { return h.server.Listening() })
		for _, h := range remaining {
			h.server.Hurry(connectionGrace)
		}
		for _, h := range remaining {
			select {
			case <-h.server.Finished():
			case <-grace.Done():
				return context.Cause(grace)
			}
		}
		return nil
	})
}
