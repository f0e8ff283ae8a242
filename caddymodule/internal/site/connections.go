package site

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"reflect"
	"sync"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// A connection is one that a server with a handler of the plugin's has accepted.
type connection struct {
	net.Conn
	clients account.Connection
}

type connKey struct{}

// connections holds each open *connection by its net.Conn, which is all that Caddy's hook is
// told when one closes.
var connections sync.Map

// trackConnections puts a *connection into the context of each of a server's requests. It is for
// the server's first site.
func trackConnections(server *caddyhttp.Server) {
	// Another module's listener wrapper may give out values that cannot be a map's keys.
	tracked := func(conn net.Conn) bool { return reflect.ValueOf(conn).Comparable() }
	server.RegisterConnContext(func(ctx context.Context, conn net.Conn) context.Context {
		c := &connection{Conn: conn}
		if tracked(conn) {
			connections.Store(conn, c)
		} else {
			c.clients.Close()
		}
		return context.WithValue(ctx, connKey{}, c)
	})
	server.RegisterConnState(func(conn net.Conn, state http.ConnState) {
		if (state == http.StateClosed || state == http.StateHijacked) && tracked(conn) {
			if c, ok := connections.LoadAndDelete(conn); ok {
				c.(*connection).clients.Close()
			}
		}
	})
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
	if c, ok := r.Context().Value(connKey{}).(*connection); ok {
		from.Connection = &c.clients
	}
	text := ClientIP(r)
	if ip, err := netip.ParseAddr(text); err == nil && ip.Is4In6() {
		from.IP = ip.Unmap().String()
	} else if err == nil {
		from.IP = text
	}
	return from
}
