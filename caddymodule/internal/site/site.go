// Package site is all that reaches into Caddy's HTTP server: where a handler stands, what
// guards it, how long its streams may live, and the server's own settings.
package site

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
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
	Moving           moving.Handler
	allowances       account.Scope
}

type usageKey struct{ policy, listen, host, matchers string }

// A Site is where in Caddy's config a handler stands.
type Site struct {
	handler caddy.Module
	server  *loadedServer
	listen  []caddy.NetworkAddress
	log     *zap.Logger
	closed  atomic.Bool

	// The rest is set when the config is committed, which is before the old config leaves its tenures.
	joined   joined
	counts   *Usage
	usageKey usageKey
	mounts   []mount
}

// New returns the site of a handler that is being provisioned. The policy is
// those of its own settings that decide what a client may do. Each variant describes further
// settings, which decide that for only some of its requests. The first is the same in every config.
func New(ctx caddy.Context, policy string, variants ...string) (*Site, error) {
	server, err := loadServer(ctx)
	if err != nil {
		return nil, err
	}
	s := &Site{handler: ctx.Module(), server: server, log: ctx.Logger().With(zap.Strings("listen", server.Listen))}
	listen := server.Listen
	if len(listen) == 0 {
		listen = []string{""}
	}
	if len(variants) == 0 {
		variants = []string{""}
	}
	s.listen = parseListen(listen)
	if !server.hasSite {
		server.hasSite = true
		s.OnStart(func() { server.clientAuths = server.readClientAuths(ctx) })
	}
	s.OnStart(func() {
		config, _ := server.config() // The self-test rejects a config whose routes cannot be read.
		s.joinTenures(config, policy, listen, variants)
		s.usageKey = usageKey{policy, listen[0], s.joined.hosts[0], s.joined.guards[0].matchers}
		counts, _ := usages.LoadOrStore(s.usageKey, new(Usage))
		s.counts, s.mounts = counts.(*Usage), config.mountsOf(s.handler)
	})
	return s, nil
}

// OnStart has f called when the handler's config is committed, which a rejected one never is.
func (s *Site) OnStart(f func()) { s.server.load.onCommit = append(s.server.load.onCommit, f) }

var notCommitted = answer(http.StatusServiceUnavailable, "this request reached a config that Caddy has not put into effect; connect again")

func answer(status int, text string) caddyhttp.Handler {
	return caddyhttp.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) error {
		http.Error(w, text, status)
		return nil
	})
}

// Refusal returns what must answer r in the handler's place, or nil. A handler calls it for each
// request that it would serve, before anything else of the site's.
func (s *Site) Refusal(r *http.Request) caddyhttp.Handler {
	if !s.server.load.await(r.Context()) {
		return notCommitted
	}
	i := s.hostIndex(r)
	guards := &s.joined.guards[i]
	refusal := s.server.clientAuths.refusalOf(r, s.joined.hosts[i], guards.otherHosts)
	for _, guard := range guards.late {
		if refusal == nil {
			refusal = guard.refusalOf(r)
		}
	}
	return refusal
}

// Close may be called on a nil site, and more than once.
func (s *Site) Close() error {
	if s == nil || s.closed.Swap(true) {
		return nil
	}
	s.server.load.retire() // Another module may have aborted Caddy's event.
	_, usageErr := usages.Delete(s.usageKey)
	errs := []error{usageErr}
	for _, key := range s.joined.keys {
		_, err := tenures.Delete(key)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// Usage is shared with the handlers that stood here in earlier configs. It is nil before OnStart.
func (s *Site) Usage() *Usage { return s.counts }

// Secure reports whether the server has TLS.
func (s *Site) Secure() bool { return len(s.server.TLSConnPolicies) > 0 }

// hostIndex returns which of the handler's host patterns r is for.
func (s *Site) hostIndex(r *http.Request) int {
	if len(s.joined.hosts) == 1 {
		return 0
	}
	return max(0, matchHost(s.joined.hosts, withoutPort(r.Host)))
}

// tenureOf returns which of the handler's tenures r belongs to.
func (s *Site) tenureOf(r *http.Request, variant int) *tenure {
	j := &s.joined
	if len(j.tenures) == 1 {
		return j.tenures[0][variant]
	}
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	return j.tenures[listenIndex(s.listen, local)*len(j.hosts)+s.hostIndex(r)][variant]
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
		if conn := connectionOf(r); conn != nil {
			contain.After(connectionGrace, func() {
				if !finished.Load() || caddy.Exiting() {
					_ = conn.Net.Close()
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
