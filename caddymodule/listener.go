package caddymodule

import (
	"cmp"
	"fmt"
	"net"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
)

const (
	defaultMaxConnections = 2_000_000
	defaultMaxHandshakes  = 10_000
	minConnectionAge      = time.Second
)

func init() {
	caddy.RegisterModule(Listener{})
}

// Listener serves a listener's HTTP/2 connections, with and without TLS, at a small part of
// what they cost in Go's server, and keeps them across reloads. Every request still goes
// through the server's routes. It must be the last of the listener wrappers.
type Listener struct {
	// MaxConnections bounds the HTTP/2 connections of each listen address.
	// Default: 2,000,000.
	MaxConnections int64 `json:"max_connections,omitempty"`

	// MaxHandshakes bounds its new connections that have yet to finish TLS, or to show
	// which protocol they speak. Default: 10,000.
	MaxHandshakes int64 `json:"max_handshakes,omitempty"`

	// MaxConnectionAge is about how long a client stays before it is made to connect again,
	// so that a balancer can even the load. Default: for ever.
	MaxConnectionAge caddy.Duration `json:"max_connection_age,omitempty"`

	wrapper *site.Wrapper
}

// CaddyModule returns the Caddy module information.
func (Listener) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.listeners.etcd", New: func() caddy.Module { return new(Listener) }}
}

// Provision sets the wrapper up.
func (l *Listener) Provision(ctx caddy.Context) (err error) {
	if err := notNegative(map[string]int64{"max_connections": l.MaxConnections, "max_handshakes": l.MaxHandshakes}); err != nil {
		return err
	}
	if l.MaxConnectionAge != 0 && time.Duration(l.MaxConnectionAge) < minConnectionAge {
		return fmt.Errorf("max_connection_age must be at least %s", minConnectionAge)
	}
	l.wrapper, err = site.NewWrapper(ctx, int(cmp.Or(l.MaxConnections, defaultMaxConnections)), int(cmp.Or(l.MaxHandshakes, defaultMaxHandshakes)))
	if err != nil {
		return err
	}
	if l.MaxConnectionAge > 0 {
		l.wrapper.LimitAge(time.Duration(l.MaxConnectionAge))
	}
	return registerMetrics(ctx)
}

// WrapListener returns a listener that gives only the connections that are not HTTP/2.
func (l *Listener) WrapListener(inner net.Listener) net.Listener { return l.wrapper.Wrap(inner) }

var (
	_ caddy.Provisioner     = (*Listener)(nil)
	_ caddy.ListenerWrapper = (*Listener)(nil)
	_ caddyfile.Unmarshaler = (*Listener)(nil)
)
