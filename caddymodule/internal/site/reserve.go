package site

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/caddyetcd/caddy-etcd/internal/descriptors"
	"github.com/caddyetcd/caddy-etcd/internal/h2"
)

type overflowKey struct{}

// ReserveDescriptors keeps the clients of every HTTP server in a config from using up the
// process's open files. It provisions the HTTP app if Caddy has not begun to, so the etcd app
// must be ready for its handlers.
func ReserveDescriptors(ctx caddy.Context) {
	descriptors.KeepSpares()
	app, err := ctx.AppIfConfigured("http")
	if err != nil {
		return // There is none, or it has failed, which Caddy reports itself.
	}
	log := ctx.Logger()
	for _, server := range app.(*caddyhttp.App).Servers {
		if server != nil {
			limitOverflow(server, log)
		}
	}
}

// limitOverflow gives an overflow connection one request in HTTP/1.1, and none in HTTP/2.
func limitOverflow(server *caddyhttp.Server, log *zap.Logger) {
	// net/http calls this before it accepts the next connection.
	server.RegisterConnContext(func(ctx context.Context, conn net.Conn) context.Context {
		if h2.Serves(conn) || !admit(conn, log) {
			return ctx
		}
		return context.WithValue(ctx, overflowKey{}, true)
	})
	server.RegisterConnState(func(conn net.Conn, state http.ConnState) {
		if state == http.StateIdle || state == http.StateClosed {
			descriptors.Dismiss(conn)
		}
	})
	beforeServing(server, refuseHTTP2OnOverflow)
}

// refuseHTTP2OnOverflow has Go's server close such a connection before it sends its SETTINGS. A
// gRPC client that had seen those would dial again at once, without backing off.
func refuseHTTP2OnOverflow(server *http.Server) {
	for protocol, serve := range server.TLSNextProto {
		server.TLSNextProto[protocol] = func(s *http.Server, conn *tls.Conn, handler http.Handler) {
			origin, ok := handler.(interface{ BaseContext() context.Context })
			if !ok || origin.BaseContext().Value(overflowKey{}) == nil {
				serve(s, conn, handler)
			}
		}
	}
}

var overflowReports = rate.Sometimes{Interval: time.Minute}

// admit is descriptors.Admit, and tells the operator of an overflow.
func admit(conn net.Conn, log *zap.Logger) (isOverflow bool) {
	if !descriptors.Admit(conn) {
		return false
	}
	overflowReports.Do(func() {
		stats := descriptors.ReadStats()
		log.Error("refusing new clients, because the open files that remain are reserved for etcd and the mirror; raise the process's limit on open files",
			zap.Int("limit", stats.Limit), zap.Int("reserved", stats.Reserve))
	})
	return true
}
