package caddymodule

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

const (
	// shortCallGrace is how long a call that is not a stream may go on after its
	// handler has gone. Lock and Campaign would otherwise wait forever.
	shortCallGrace = 1500 * time.Millisecond
	// connectionGrace is how long after that a peer that has stopped reading may
	// hold its connection, and with it Caddy's exit.
	connectionGrace = 3 * time.Second
)

var (
	errHandlerGone = status.Error(codes.Unavailable, "etcd_proxy: the handler was removed, or its access settings changed")
	errExiting     = status.Error(codes.Unavailable, "etcd_proxy: the proxy is shutting down")

	// exiting ends when Caddy starts to exit, which would wait for open streams.
	exiting, exit = context.WithCancelCause(context.Background())

	// tenures holds a *tenure by its tenureKey.
	tenures = caddy.NewUsagePool()
)

// A tenure lasts while consecutive configs offer the same access at the same
// address. Streams belong to it, and not to the handler that accepted them.
type tenure struct {
	ctx context.Context
	end context.CancelCauseFunc
	// watches and streams are counted here so that limits hold across reloads.
	watches, streams atomic.Int64
}

type tenureKey struct{ access, listen, host string }

func (t *tenure) Destruct() error {
	t.end(errHandlerGone)
	return nil
}

// A site is where in Caddy's config a handler stands.
type site struct {
	server *caddyhttp.Server
	listen []caddy.NetworkAddress
	// placement's hosts are just "" if the site has none.
	placement
	// keys and tenures have an entry for each listen address and host, in order.
	keys    []tenureKey
	tenures []*tenure
}

type connKey struct{}

// newSite joins or starts the tenures of a handler that is being provisioned.
// The policy is those of its own settings that decide what a client may do.
func newSite(ctx caddy.Context, policy string) (*site, error) {
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok {
		return nil, errors.New("the handler is not in an HTTP server")
	}
	s := &site{server: server, placement: describeRoute(ctx, server)}
	if s.lateRefusal {
		ctx.Logger().Warn(`a "respond" with a matcher and status 401 or 403 comes after this handler, and does not guard it; use "error" or "abort" for that`,
			zap.Strings("listen", server.Listen))
	}
	if len(s.hosts) == 0 {
		s.hosts = []string{""}
	}
	listen := server.Listen
	if len(listen) == 0 {
		listen = []string{""}
	}
	for _, text := range listen {
		// Caddy itself reports an address that is wrong.
		address, _ := caddy.ParseNetworkAddress(text)
		s.listen = append(s.listen, address)
		for _, host := range s.hosts {
			key := tenureKey{policy + s.guards, text, host}
			value, _, _ := tenures.LoadOrNew(key, func() (caddy.Destructor, error) {
				t := new(tenure)
				t.ctx, t.end = context.WithCancelCause(exiting)
				return t, nil
			})
			s.keys, s.tenures = append(s.keys, key), append(s.tenures, value.(*tenure))
		}
	}
	server.RegisterConnContext(func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn)
	})
	server.RegisterOnShutdown(func() {
		if caddy.Exiting() {
			exit(errExiting)
		}
	})
	return s, nil
}

// close may be called on a nil site, and more than once.
func (s *site) close() error {
	if s == nil {
		return nil
	}
	var errs []error
	for _, key := range s.keys {
		_, err := tenures.Delete(key)
		errs = append(errs, err)
	}
	s.keys = nil
	return errors.Join(errs...)
}

// usage is the tenure that keeps the handler's counts.
func (s *site) usage() *tenure { return s.tenures[0] }

func (s *site) secure() bool { return len(s.server.TLSConnPolicies) > 0 }

// hostOf returns the index of the pattern that r's host matches, or -1.
func hostOf(r *http.Request, patterns []string) int {
	host, _, err := net.SplitHostPort(r.Host)
	if err != nil {
		host = strings.Trim(r.Host, "[]")
	}
	return slices.IndexFunc(patterns, func(pattern string) bool { return matchesHost(pattern, host) })
}

func (s *site) tenureOf(r *http.Request) *tenure {
	if len(s.tenures) == 1 {
		return s.tenures[0]
	}
	listener := 0
	if local, ok := r.Context().Value(http.LocalAddrContextKey).(net.Addr); ok {
		host, portText, _ := net.SplitHostPort(local.String())
		port, _ := strconv.ParseUint(portText, 10, 16)
		for i, a := range s.listen {
			if a.Host == local.String() || uint(port) >= a.StartPort && uint(port) <= a.EndPort {
				if listener = i; a.Host == host || a.Host == local.String() {
					break
				}
			}
		}
	}
	return s.tenures[listener*len(s.hosts)+max(0, hostOf(r, s.hosts))]
}

// admit ties a request to its tenure until done is called. When that ends, so
// does the request's context, with a gRPC status as its cause.
func (s *site) admit(r *http.Request, stream bool) (_ *http.Request, done func()) {
	t := s.tenureOf(r)
	ctx, cancel := rpc.WithAbort(r.Context())
	var finished atomic.Bool
	stop := context.AfterFunc(t.ctx, func() {
		grace := shortCallGrace
		if stream {
			grace = 0
		}
		time.AfterFunc(grace, func() { cancel(context.Cause(t.ctx)) })
		if conn, ok := ctx.Value(connKey{}).(net.Conn); ok {
			time.AfterFunc(connectionGrace, func() {
				if !finished.Load() || caddy.Exiting() {
					_ = conn.Close()
				}
			})
		}
	})
	return r.WithContext(ctx), func() {
		finished.Store(true)
		stop()
		cancel(nil)
	}
}
