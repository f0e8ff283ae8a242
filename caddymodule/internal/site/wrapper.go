package site

import (
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/pipeline"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/h2"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
)

const (
	// wrapperName is the wrapper's in a config.
	wrapperName = "etcd"
	// stallLimit is how long a peer may leave a frame unfinished.
	stallLimit = time.Minute
	// unreadLimit is how long a request may go unread while too many are. etcd gives a call up sooner.
	unreadLimit = 10 * time.Second
)

// A Wrapper puts the plugin's own HTTP/2 server on the listeners of one of Caddy's servers.
type Wrapper struct {
	server *loadedServer
	limits h2.Limits
	log    *zap.Logger
	// http is set by the first connection that net/http is given.
	http *http.Server
}

// NewWrapper returns the Wrapper for the server that ctx is provisioning.
func NewWrapper(ctx caddy.Context, maxConnections, maxHandshakes int) (*Wrapper, error) {
	server, err := loadServer(ctx)
	if err != nil {
		return nil, err
	}
	if err := checkLast(server.ListenerWrappersRaw); err != nil {
		return nil, err
	}
	limits := h2.Limits{Connections: maxConnections, Handshakes: maxHandshakes, Stall: stallLimit, Unread: unreadLimit}
	w := &Wrapper{server: server, limits: limits, log: ctx.Logger()}
	adaptProtocols(server.Server)
	beforeServing(server.Server, func(s *http.Server) { w.http = s })
	return w, nil
}

// LimitAge has the wrapper's connections moved after about so long, while its config is in effect.
func (w *Wrapper) LimitAge(age time.Duration) {
	l := w.server.load
	ours := func(c *moving.Connection) bool { return h2.Serves(c.Net) && l.serverAt(c.Net.LocalAddr()) == w.server }
	l.onCommit = append(l.onCommit, func() { contain.Go(func() { moving.LimitAge(l.ctx, age, ours) }) })
}

// checkLast refuses wrappers after ours. They would never see an HTTP/2 connection, and if
// one were "tls", its clients would be served without it.
func checkLast(wrappers []json.RawMessage) error {
	names := make([]string, len(wrappers))
	for i, text := range wrappers {
		var module struct{ Wrapper string }
		if err := json.Unmarshal(text, &module); err != nil {
			return err
		}
		names[i] = module.Wrapper
	}
	if next := slices.Index(names, wrapperName) + 1; next < len(names) {
		return fmt.Errorf(`the listener wrapper "etcd" is followed by %q, which would see no HTTP/2 connection; put "etcd" last, and once`, names[next])
	}
	return nil
}

// Wrap takes over the connections of an earlier config, if they were made on the same terms.
func (w *Wrapper) Wrap(inner net.Listener) net.Listener {
	protocols := protocolsOf(w.server.Server, listenIndex(parseListen(w.server.Listen), inner.Addr()))
	// Caddy itself takes either name to allow both.
	if !slices.Contains(protocols, "h2") && !slices.Contains(protocols, "h2c") {
		return inner
	}
	t, err := w.server.terms()
	if err != nil {
		w.log.Warn("every reload will close this listener's connections, because its TLS policies cannot be compared", zap.Stringer("address", inner.Addr()), zap.Error(err))
	}
	t.address, t.protocols = inner.Addr().String(), fmt.Sprint(protocols)
	config := h2.Config{
		Limits: w.limits, InEffect: w.server.load.isCommitted, Prepare: mendAuthority, Detaches: pipeline.Detaches,
		HTTP:  func() *http.Server { return w.http },
		Admit: func(conn net.Conn) bool { return admit(conn, w.log) },
	}
	// Caddy gives this its default only after it has provisioned the wrappers.
	config.WriteIdle = time.Duration(w.server.WriteIdleTimeout)
	return &primed{Listener: listen(inner, config, t)}
}

// A primed listener first gives net/http a connection that is closed already. Caddy's
// http.Server, and what other modules add to it, show only when that accepts a connection.
type primed struct {
	net.Listener
	done bool
}

func (p *primed) Accept() (net.Conn, error) {
	if p.done {
		return p.Listener.Accept()
	}
	p.done = true
	ours, theirs := net.Pipe()
	_ = theirs.Close()
	// Of all kinds of connection, Caddy takes only this one on any listener without a warning.
	return tls.Server(ours, &tls.Config{}), nil
}

// terms are all that a connection has passed before its first request. A new config may
// take it over only if it would have had to pass the same.
type terms struct {
	address, protocols string
	// digest covers the use of TLS, its policies and the other listener wrappers. It is zero if those
	// could not be read, and then equals no other.
	digest      [sha256.Size]byte
	authorities []*x509.CertPool
}

func (t terms) equal(other terms) bool {
	return t.digest != [sha256.Size]byte{} && t.digest == other.digest && t.address == other.address && t.protocols == other.protocols &&
		slices.EqualFunc(t.authorities, other.authorities, (*x509.CertPool).Equal)
}

func (s *loadedServer) readTerms() (t terms, err error) {
	config, err := s.config()
	if err != nil {
		return terms{}, err
	}
	lists, err := readLists(config.TLSPolicies...)
	if err != nil {
		return terms{}, err
	}
	for _, policy := range s.TLSConnPolicies {
		if policy.TLSConfig != nil && policy.TLSConfig.ClientCAs != nil {
			t.authorities = append(t.authorities, policy.TLSConfig.ClientCAs)
		}
	}
	t.digest, err = digestOf([]any{len(s.TLSConnPolicies) > 0, s.httpPort, config.TLSPolicies, lists, config.otherWrappers()})
	return t, err
}

// holders are the HTTP/2 servers that have a listener or a connection, oldest first.
var holders struct {
	sync.Mutex
	all []holder
}

type holder struct {
	terms  terms
	server *h2.Server
}

// listen joins the newest server that has these terms, or starts one.
func listen(inner net.Listener, config h2.Config, t terms) *h2.Listener {
	holders.Lock()
	defer holders.Unlock()
	var earlier *h2.Server
	for _, h := range holders.all {
		if h.terms.equal(t) {
			earlier = h.server
		}
	}
	l := h2.Listen(inner, config, earlier)
	if server := l.Server(); server != earlier {
		holders.all = append(holders.all, holder{t, server})
		contain.Go(func() {
			<-server.Finished()
			holders.Lock()
			defer holders.Unlock()
			holders.all = slices.DeleteFunc(holders.all, func(h holder) bool { return h.server == server })
		})
	}
	return l
}

func allHolders() []holder {
	holders.Lock()
	defer holders.Unlock()
	return slices.Clone(holders.all)
}
