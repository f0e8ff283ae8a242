package site

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"reflect"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/h2"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
)

type connKey struct{}

// trackConnections puts a *moving.Connection into the context of each of a server's requests. With the
// listener wrapper, that outlasts a reload.
func trackConnections(server *caddyhttp.Server) {
	// Another module's listener wrapper may give out values that cannot be a map's keys.
	tracked := func(conn net.Conn) bool { return reflect.ValueOf(conn).Comparable() }
	server.RegisterConnContext(func(ctx context.Context, conn net.Conn) context.Context {
		if tracked(conn) {
			return context.WithValue(ctx, connKey{}, moving.Open(conn))
		}
		c := &moving.Connection{Net: conn}
		c.Clients.Close()
		return context.WithValue(ctx, connKey{}, c)
	})
	server.RegisterConnState(func(conn net.Conn, state http.ConnState) {
		switch ended := state == http.StateClosed || state == http.StateHijacked; {
		case h2.GoesOn(conn), !tracked(conn):
		case ended:
			moving.Closed(conn)
		default:
			moving.SetIdle(conn, state == http.StateIdle)
		}
	})
}

// connectionOf returns nil over HTTP/3.
func connectionOf(r *http.Request) *moving.Connection {
	c, _ := r.Context().Value(connKey{}).(*moving.Connection)
	return c
}

// CloseIfLeaving has Go's server end a connection that is being moved, once its requests have ended.
func CloseIfLeaving(w http.ResponseWriter, r *http.Request) {
	if connectionOf(r).Leaving() {
		w.Header().Set("Connection", "close")
	}
}

// Limit sets the rules of a handler that is being provisioned. They take effect when its config
// starts, for the streams that it takes over too.
func (s *Site) Limit(rules []account.Rule) error {
	limits, err := account.NewRules(rules)
	s.OnStart(func() {
		limits.Scope = &s.counts.allowances
		for _, row := range s.joined.tenures {
			row[0].policy.Store(limits)
		}
	})
	return err
}

// OriginOf is for a site that has been given its Limit.
func (s *Site) OriginOf(r *http.Request) (from call.Origin) {
	from.Policy = &s.tenureOf(r, 0).policy
	from.Conn = connectionOf(r)
	if from.Conn != nil {
		from.Connection = &from.Conn.Clients
	}
	text := ClientIP(r)
	if ip, err := netip.ParseAddr(text); err == nil && ip.Is4In6() {
		from.IP = ip.Unmap().String()
	} else if err == nil {
		from.IP = text
	}
	return from
}
