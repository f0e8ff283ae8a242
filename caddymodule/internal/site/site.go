// Package site is all that reaches into Caddy's HTTP server: where a handler stands, what
// guards it, how long its streams may live, and the server's own settings.
package site

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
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

	// usages holds a *Usage by its usageKey.
	usages = caddy.NewUsagePool()
)

// A Usage is a handler's counts, which outlive it so that limits hold across reloads.
type Usage struct {
	Watches, Streams atomic.Int64
	allowances       account.Scope
}

type usageKey struct{ policy, listen, host, matchers string }

// A Site is where in Caddy's config a handler stands.
type Site struct {
	server *caddyhttp.Server
	listen []caddy.NetworkAddress
	// placement's hosts are just "" if the site has none.
	placement

	log *zap.Logger

	counts   *Usage
	usageKey usageKey
	// join returns the handler's tenures, and joins them the first time. Guards can
	// be read only once the whole server is provisioned, for which Caddy has no hook.
	// So that is at the first request or when the config has started, whichever is
	// sooner. Both are before the old config leaves its tenures.
	join   func() joined
	closed atomic.Bool
	// onStart and limits are set while the handler is provisioned.
	onStart []func()
	limits  *account.Rules
}

// New returns the site of a handler that is being provisioned. The policy is
// those of its own settings that decide what a client may do. Each variant describes further
// settings, which decide that for only some of its requests.
func New(ctx caddy.Context, policy string, variants ...string) (*Site, error) {
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok {
		return nil, errors.New("the handler is not in an HTTP server")
	}
	events, err := ctx.App("events")
	if err != nil {
		return nil, err
	}
	s := &Site{server: server, placement: place(ctx, server), log: ctx.Logger().With(zap.Strings("listen", server.Listen))}
	if err := events.(*caddyevents.App).On("started", s); err != nil {
		return nil, err
	}
	if s.lateRefusal {
		s.log.Warn(`a "respond" with a matcher and status 401 or 403 comes after this handler, and does not guard it; use "error" or "abort" for that`)
	}
	listen := server.Listen
	if len(listen) == 0 {
		listen = []string{""}
	}
	s.listen = parseListen(listen)
	s.usageKey = usageKey{policy, listen[0], s.hosts[0], strings.Join(s.matchers, "\n")}
	counts, _ := usages.LoadOrStore(s.usageKey, new(Usage))
	s.counts = counts.(*Usage)
	read, first := shareConfig(ctx, server)
	if first {
		trackConnections(server)
	}
	s.join = sync.OnceValue(func() joined {
		if s.closed.Load() {
			return joined{tenures: []*tenure{endedTenure()}} // The config never started.
		}
		j := joinTenures(read, ctx.Module(), policy, listen)
		j.joinVariants(variants)
		return j
	})
	hookExit(server)
	return s, nil
}

// Handle receives Caddy's event for a config that has started.
func (s *Site) Handle(context.Context, caddy.Event) error {
	if err := s.join().err; err != nil {
		s.log.Warn("every reload will end this handler's streams, because its guards cannot be compared", zap.Error(err))
	}
	for _, f := range s.onStart {
		f()
	}
	return nil
}

// OnStart has f called once the handler's config has started, which one that fails never does.
func (s *Site) OnStart(f func()) { s.onStart = append(s.onStart, f) }

// Close may be called on a nil site, and more than once.
func (s *Site) Close() error {
	if s == nil || s.closed.Swap(true) {
		return nil
	}
	_, usageErr := usages.Delete(s.usageKey)
	_, configErr := serverConfigs.Delete(s.server)
	errs := []error{usageErr, configErr}
	for _, key := range s.join().keys {
		_, err := tenures.Delete(key)
		errs = append(errs, err)
	}
	for _, key := range s.join().variantKeys {
		_, err := variantTenures.Delete(key)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Usage is shared with the handlers that stood here in earlier configs.
func (s *Site) Usage() *Usage { return s.counts }

// Secure reports whether the server has TLS.
func (s *Site) Secure() bool { return len(s.server.TLSConnPolicies) > 0 }

// RedactsLogs reports whether the server has an access log that leaves out credentials.
func (s *Site) RedactsLogs() bool {
	return s.server.Logs != nil && !s.server.Logs.ShouldLogCredentials
}

// hostOf returns the index of the pattern that r's host matches, or -1.
func hostOf(r *http.Request, patterns []string) int {
	host, _, err := net.SplitHostPort(r.Host)
	if err != nil {
		host = strings.Trim(r.Host, "[]")
	}
	return slices.IndexFunc(patterns, func(pattern string) bool { return matchesHost(pattern, host) })
}

// tenureIndex returns which of the handler's tenures r belongs to.
func (s *Site) tenureIndex(r *http.Request) int {
	j := s.join()
	if len(j.tenures) == 1 {
		return 0
	}
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return listenIndex(s.listen, local)*len(j.hosts) + max(0, hostOf(r, j.hosts))
}

func (s *Site) tenureOf(r *http.Request, variant int) *tenure {
	j, i := s.join(), s.tenureIndex(r)
	if j.variants == nil {
		return j.tenures[i]
	}
	return j.variants[i][variant]
}

// listenIndex returns which of a server's addresses local is, or 0.
func listenIndex(listen []caddy.NetworkAddress, local net.Addr) (index int) {
	if local == nil {
		return 0
	}
	host, portText, _ := net.SplitHostPort(local.String())
	port, _ := strconv.ParseUint(portText, 10, 16)
	for i, a := range listen {
		if a.Host == local.String() || uint(port) >= a.StartPort && uint(port) <= a.EndPort {
			if index = i; a.Host == host || a.Host == local.String() {
				break
			}
		}
	}
	return index
}

// parseListen leaves it to Caddy to report an address that is wrong.
func parseListen(texts []string) []caddy.NetworkAddress {
	addresses := make([]caddy.NetworkAddress, len(texts))
	for i, text := range texts {
		addresses[i], _ = caddy.ParseNetworkAddress(text)
	}
	return addresses
}

// Admit ties a request to its tenure until done is called. When that ends, so
// does the request's context, with a gRPC status as its cause.
func (s *Site) Admit(r *http.Request, stream bool) (_ *http.Request, done func()) {
	return s.AdmitVariant(r, 0, stream)
}

// AdmitVariant is Admit for a site that has variants. It takes the index of the request's.
func (s *Site) AdmitVariant(r *http.Request, variant int, stream bool) (_ *http.Request, done func()) {
	t := s.tenureOf(r, variant)
	if stream {
		s.suggestWrapper(r)
	}
	ctx, cancel := rpc.WithAbort(r.Context())
	var finished atomic.Bool
	tie := wake.OnDone(t.ctx, func() {
		grace := shortCallGrace
		if stream {
			grace = 0
		}
		contain.After(grace, func() { cancel(context.Cause(t.ctx)) })
		if conn, ok := ctx.Value(connKey{}).(*connection); ok {
			contain.After(connectionGrace, func() {
				if !finished.Load() || caddy.Exiting() {
					_ = conn.Close()
				}
			})
		}
	})
	return r.WithContext(ctx), func() {
		finished.Store(true)
		tie.Leave()
		cancel(nil)
	}
}
