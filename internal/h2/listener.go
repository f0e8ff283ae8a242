package h2

import (
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/http2"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/descriptors"
)

// A Config says how a Listener serves.
type Config struct {
	Limits
	// HTTP returns the server whose handler, timeouts, hooks and log apply. It is called at
	// the first Accept.
	HTTP func() *http.Server
	// InEffect reports whether the configuration has taken over. Until then, which
	// may be never, an earlier Listener goes on serving. It must not block.
	InEffect func() bool
	// Admit is descriptors.Admit. An overflow connection may speak only HTTP/1.1.
	Admit func(net.Conn) (isOverflow bool)
	// Prepare may change a request before the handler gets it.
	Prepare func(*http.Request)
	// Detaches reports whether a request is likely to be detached. Those wait
	// their turn among themselves, and hold up no others.
	Detaches func(*http.Request) bool
}

// A Listener keeps the HTTP/2 connections of another, and returns the rest from Accept.
type Listener struct {
	net.Listener
	config Config
	server *Server

	// settled is closed by the first Accept, which sets http and flow, or by a Close before that.
	settle  sync.Once
	settled chan struct{}
	http    *http.Server
	flow    flow

	passed  chan accepted
	closing sync.Once
	closed  chan struct{}
}

type accepted struct {
	conn net.Conn
	err  error
}

// Listen returns a Listener on inner. It takes over the connections of earlier, unless that
// is nil or has already told them to go away; then it has a Server of its own.
func Listen(inner net.Listener, config Config, earlier *Server) *Listener {
	l := &Listener{Listener: inner, config: config, settled: make(chan struct{}), passed: make(chan accepted), closed: make(chan struct{})}
	if earlier == nil || !earlier.join(l) {
		newServer().join(l)
	}
	return l
}

// Server returns the holder of the Listener's connections.
func (l *Listener) Server() *Server { return l.server }

// Accept returns the next connection that does not speak HTTP/2.
func (l *Listener) Accept() (net.Conn, error) {
	l.settle.Do(func() {
		l.http = l.config.HTTP()
		l.flow = flowOf(l.http)
		close(l.settled)
		contain.Go(l.acceptAll)
	})
	select {
	case a := <-l.passed:
		return a.conn, a.err
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

// Close leaves the connections to the Server's other Listeners, if it has any.
func (l *Listener) Close() (err error) {
	l.closing.Do(func() {
		l.server.leave(l)
		l.settle.Do(func() { close(l.settled) })
		close(l.closed)
		err = l.Listener.Close()
	})
	return err
}

// acceptAll leaves errors to the caller of Accept, whose pause before the next call slows it too.
func (l *Listener) acceptAll() {
	for {
		nc, err := l.acceptOne()
		home := cmp.Or(l.server.home(), l)
		switch {
		case err != nil:
			if !l.pass(accepted{err: err}) {
				return
			}
		case l.server.arrive(home.config.Limits):
			isOverflow := l.config.Admit(nc)
			place := l.server.greetings.add(nc)
			contain.Warm(func() { home.greet(nc, place, isOverflow) })
		default:
			_ = transport(nc).Close()
		}
	}
}

// acceptOne makes a panic in another module's listener an error after which net/http tries again.
func (l *Listener) acceptOne() (nc net.Conn, err error) {
	defer contain.Handle(func(error) { err = &net.OpError{Op: "accept", Addr: l.Addr(), Err: syscall.EINTR} })
	return l.Listener.Accept()
}

func (l *Listener) pass(a accepted) bool {
	select {
	case l.passed <- a:
		return true
	case <-l.closed:
		return false
	}
}

// greet finds out what a connection speaks, and gives it to the server for that.
func (l *Listener) greet(nc net.Conn, place *greeting, isOverflow bool) {
	defer l.server.arrived()
	defer contain.Handle(func(error) { _ = nc.Close() })
	_ = nc.SetDeadline(after(l.greetingTimeout()).time())
	other, err := l.identify(nc, place)
	_ = nc.SetDeadline(time.Time{})
	switch {
	case err != nil, other == nil && isOverflow:
		descriptors.Dismiss(nc)
		_ = nc.Close()
	case other == nil:
		startConn(l, nc)
	default:
		for home := l.server.home(); home != nil; home = l.server.home() {
			if home.pass(accepted{conn: other}) {
				return
			}
		}
		_ = nc.Close()
	}
}

// greetingTimeout is what net/http allows a TLS handshake.
func (l *Listener) greetingTimeout() time.Duration {
	var deadline instant
	for _, timeout := range []time.Duration{l.http.ReadHeaderTimeout, l.http.ReadTimeout, l.http.WriteTimeout} {
		deadline = earlier(deadline, after(timeout))
	}
	if deadline == 0 {
		return l.config.Stall
	}
	return deadline.left()
}

// identify reads HTTP/2's preface. If the connection is not for this server, it returns
// what net/http should be given in its place.
func (l *Listener) identify(nc net.Conn, place *greeting) (other net.Conn, err error) {
	defer place.leave()
	secure, isTLS := nc.(*tls.Conn)
	if isTLS {
		// net/http gets the same error from its own Handshake, and reports it.
		if place.handshake(l.baseContext(nc), secure) != nil || secure.ConnectionState().NegotiatedProtocol != http2.NextProtoTLS {
			return nc, nil
		}
	}
	seen := make([]byte, 0, len(http2.ClientPreface))
	for len(seen) < cap(seen) {
		n, err := nc.Read(seen[len(seen):cap(seen)])
		seen = seen[:len(seen)+n]
		switch isPreface := strings.HasPrefix(http2.ClientPreface, string(seen)); {
		case !isPreface && isTLS:
			totals.dropped[Malformed].Add(1)
			return nil, http2.ConnectionError(http2.ErrCodeProtocol)
		case !isPreface:
			return replay(nc, seen), nil
		case err != nil:
			return nil, err
		}
	}
	return nil, nil
}

// baseContext has what net/http puts in the context of a connection.
func (l *Listener) baseContext(nc net.Conn) context.Context {
	ctx := context.WithValue(context.Background(), http.ServerContextKey, l.http)
	return context.WithValue(ctx, http.LocalAddrContextKey, nc.LocalAddr())
}

func (l *Listener) logf(format string, args ...any) {
	if l.http.ErrorLog != nil {
		l.http.ErrorLog.Printf(format, args...)
	}
}

// transport returns what is under a connection's TLS, if it has any.
func transport(nc net.Conn) net.Conn {
	if secure, ok := nc.(*tls.Conn); ok {
		return secure.NetConn()
	}
	return nc
}

// A tlsStater is a *tls.Conn, or another wrapper's connection on top of one.
type tlsStater interface{ ConnectionState() tls.ConnectionState }

// replay returns a connection that gives seen before what else nc has.
func replay(nc net.Conn, seen []byte) net.Conn {
	r := &replayed{nc, seen}
	if state, ok := nc.(tlsStater); ok {
		return struct {
			*replayed
			tlsStater
		}{r, state}
	}
	return r
}

type replayed struct {
	net.Conn
	seen []byte
}

func (r *replayed) Read(p []byte) (int, error) {
	if len(r.seen) == 0 {
		return r.Conn.Read(p)
	}
	n := copy(p, r.seen)
	r.seen = r.seen[n:]
	return n, nil
}

// NetConn returns the connection as it was accepted.
func (r *replayed) NetConn() net.Conn { return r.Conn }

// ReadFrom keeps sendfile within net/http's reach.
func (r *replayed) ReadFrom(from io.Reader) (int64, error) { return io.Copy(r.Conn, from) }

// CloseWrite lets net/http end a reply without a reset.
func (r *replayed) CloseWrite() error {
	if half, ok := r.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}
