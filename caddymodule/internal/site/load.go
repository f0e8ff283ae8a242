package site

// Caddy starts a new config's listeners beside the old one's, and can still reject it afterwards,
// as when one of its other ports is taken. Meanwhile new connections reach either config, and with
// the listener wrapper the open ones reach the new. So a config serves nothing until it is
// committed, which is when Caddy has begun to stop the one before it. Until then, and for good if
// it is rejected, its servers hand their requests to the config in effect. Where that has no
// server to match, the plugin's handlers wait for the outcome.

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
)

// commitPatience is how long a request waits for its config to be committed.
const commitPatience = 10 * time.Second

// A load is one of Caddy's configs. Its fields change only while it is provisioned.
type load struct {
	// ctx ends when the config is rejected or replaced.
	ctx context.Context
	// committed ends with the commit.
	committed context.Context
	commit    context.CancelFunc
	servers   map[*caddyhttp.Server]*loadedServer
	onCommit  []func()
	// shutdownDelay is how long Caddy goes on serving the listeners that no later config has.
	shutdownDelay time.Duration
}

var (
	// loads holds a *load by its *caddyevents.App, of which each config has one.
	loads sync.Map
	// inEffect is the committed load, or nil if Caddy's running config has no site of the plugin's.
	inEffect atomic.Pointer[load]

	// succession guards the writing of inEffect, and successor, which has started and waits for
	// inEffect to stop.
	succession sync.Mutex
	successor  *load
)

// loadOf returns the load that ctx is provisioning.
func loadOf(ctx caddy.Context) (*load, error) {
	app, err := ctx.App("events")
	if err != nil {
		return nil, err
	}
	events := app.(*caddyevents.App)
	if known, ok := loads.Load(events); ok {
		return known.(*load), nil
	}
	l := &load{ctx: ctx, servers: map[*caddyhttp.Server]*loadedServer{}}
	l.committed, l.commit = context.WithCancel(context.Background())
	loads.Store(events, l)
	contain.OnDone(ctx, func() { loads.Delete(events) })
	return l, events.Subscribe(&caddyevents.Subscription{Events: []string{"started", "stopping"}, Handlers: []caddyevents.Handler{l}})
}

// Handle receives Caddy's events. "started" is not yet the commit: Caddy can fail after it, on the
// port of its remote admin endpoint for one.
func (l *load) Handle(_ context.Context, event caddy.Event) error {
	if event.Name() == "stopping" {
		l.retire()
		l.drain()
		return nil
	}
	succession.Lock()
	defer succession.Unlock()
	current := inEffect.Load()
	if current == nil || current.ctx.Err() != nil {
		l.commitLocked()
	} else {
		successor = l
	}
	return nil
}

// retire commits the successor, if l is in effect.
func (l *load) retire() {
	succession.Lock()
	defer succession.Unlock()
	if inEffect.Load() != l {
		return
	}
	if successor != nil && successor.ctx.Err() == nil {
		successor.commitLocked()
	} else {
		inEffect.Store(nil)
	}
	successor = nil
}

// drain spreads the clients of the listeners that are about to close over the delay.
func (l *load) drain() {
	if l.shutdownDelay <= 0 || !l.isCommitted() {
		return
	}
	next := inEffect.Load()
	moving.Drain(l.shutdownDelay, func(c *moving.Connection) bool {
		return c.Net != nil && l.serverAt(c.Net.LocalAddr()) != nil && (next == nil || next.serverAt(c.Net.LocalAddr()) == nil)
	})
}

func (l *load) commitLocked() {
	for _, f := range l.onCommit {
		f()
	}
	l.commit()
	inEffect.Store(l)
}

func (l *load) isCommitted() bool { return l.committed.Err() != nil }

// await reports whether l is committed, and waits if that is still open.
func (l *load) await(ctx context.Context) bool {
	if l.isCommitted() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, commitPatience)
	defer cancel()
	select {
	case <-l.committed.Done():
	case <-l.ctx.Done():
	case <-ctx.Done():
	}
	return l.isCommitted()
}

// A loadedServer is what the plugin's modules on one of Caddy's servers share.
type loadedServer struct {
	*caddyhttp.Server
	load *load
	// httpPort is the app's, on which no server uses TLS.
	httpPort uint
	// These may be called only once Caddy has provisioned the whole server.
	config func() (*serverConfig, error)
	terms  func() (terms, error)

	hasSite bool
	// clientAuths is set when the config is committed.
	clientAuths *clientAuths
	// secrets is nil unless a handler has some to keep out of the logs.
	secrets *secrets
}

// loadServer returns the shared state of the server that ctx is provisioning.
func loadServer(ctx caddy.Context) (*loadedServer, error) {
	server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if !ok {
		return nil, errors.New("the module is not in an HTTP server")
	}
	l, err := loadOf(ctx)
	if err != nil {
		return nil, err
	}
	if known, ok := l.servers[server]; ok {
		return known, nil
	}
	appJSON := httpAppJSON(ctx)
	app, err := ctx.App("http")
	if err != nil {
		return nil, err
	}
	s := &loadedServer{Server: server, load: l, httpPort: uint(cmp.Or(app.(*caddyhttp.App).HTTPPort, caddyhttp.DefaultHTTPPort))}
	s.config = sync.OnceValues(func() (*serverConfig, error) { return readServerConfig(appJSON, server) })
	s.terms = sync.OnceValues(s.readTerms)
	hookExit(server)
	trackConnections(server)
	l.shutdownDelay = time.Duration(app.(*caddyhttp.App).ShutdownDelay)
	l.servers[server] = s
	// The terms include files, which may have changed by the next reload.
	l.onCommit = append(l.onCommit, func() { _, _ = s.terms() })
	beforeServing(server, func(front *http.Server) {
		own := front.Handler
		front.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if predecessor := s.predecessorFor(r); predecessor != nil {
				predecessor.ServeHTTP(w, r)
			} else {
				own.ServeHTTP(w, r)
			}
		})
	})
	return s, nil
}

// predecessorFor returns the server in effect that is to answer r in the place of s, or nil. The
// connection must have passed what that server would have asked of it.
func (s *loadedServer) predecessorFor(r *http.Request) *loadedServer {
	current := inEffect.Load()
	if current == nil || s.load.isCommitted() {
		return nil
	}
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	other := current.serverAt(local)
	if other == nil {
		return nil
	}
	// Terms that cannot be read equal no others.
	own, _ := s.terms()
	theirs, _ := other.terms()
	if !own.equal(theirs) {
		return nil
	}
	return other
}

// serverAt returns the server that would have accepted a connection to local, or nil.
func (l *load) serverAt(local net.Addr) (found *loadedServer) {
	if local == nil {
		return nil
	}
	dialled, isTCP := local.(*net.TCPAddr)
	for _, server := range l.servers {
		for _, listener := range server.Listeners() {
			if listener.Addr().String() == local.String() {
				return server
			}
			bound, ok := listener.Addr().(*net.TCPAddr)
			if ok && isTCP && bound.IP.IsUnspecified() && bound.Port == dialled.Port {
				found = server
			}
		}
	}
	return found
}
