package h2

import (
	"cmp"
	"container/list"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// closeDelay is how long a connection stays open after its last frame. Closing a socket that
// has unread input resets it, and the peer would lose what it has not read yet.
const closeDelay = time.Second

var errConnClosed = errors.New("client disconnected")

// A phase only ever moves forward.
type phase uint8

const (
	serving phase = iota
	// draining has sent GOAWAY, and serves the streams that it had.
	draining
	// failed has no streams, and is not read.
	failed
	// flushing is the same after draining, and lasts until the output has left.
	flushing
	closed
)

var connIDs atomic.Uint64

// A conn is one HTTP/2 connection.
type conn struct {
	server *Server
	net    net.Conn
	id     uint64
	remote string
	flow   flow

	// parked is whether the poller may start a reader.
	parked atomic.Bool
	// input belongs to the reader, of which there is one at most.
	input input

	// mu guards the rest, and the streams.
	mu    sync.Mutex
	phase phase
	// home is the Listener that served the last request, and ctx what its hooks made of the
	// connection. Only the reader changes them, so it may read them without the lock.
	home *Listener
	ctx  context.Context

	// streams are those that are open. active also counts closed ones that still have a
	// handler or an owner, and handlers those that are in a handler.
	streams          map[uint32]*Stream
	active, handlers int
	// queued counts those that wait among openings.
	queued int
	// lastOpened is the highest stream ID that the peer has used, lastServed the highest that
	// may have reached a handler, and lastReset the last for which RST_STREAM was sent.
	lastOpened, lastServed, lastReset uint32
	overhead                          overhead

	// unread counts the request bytes in streams. unreturned counts those that have left them,
	// and that the peer may not send again yet.
	unread, unreturned int
	// relieved tells a reader that has paused that there is less of what it waits for.
	relieved wake.Signal

	// out is what waits for the socket, or nil. The reader sees that it leaves by flushBy.
	out     *[]byte
	flushBy instant
	// writing is whether a goroutine has the job of writing to the socket.
	writing bool
	// sendWindow is the connection's, and peerWindow is what each stream starts with.
	sendWindow, peerWindow int64
	// senders are the streams that wait for sendWindow or for room in out, in order, or nil.
	senders *list.List
	// sentAt is when a frame of a body was last queued.
	sentAt instant
	// patience is how long a write may wait, streams or not, unless it is zero. hadDetached allows that.
	patience    time.Duration
	hadDetached bool

	// timer goes off at timerAt, which is no later than any of the four deadlines.
	timer                             *time.Timer
	timerAt                           instant
	frameBy, writeBy, idleAt, closeAt instant
}

// startConn serves a connection whose preface has been read.
func startConn(l *Listener, nc net.Conn) {
	c := &conn{
		server: l.server, net: nc, id: connIDs.Add(1), remote: nc.RemoteAddr().String(), flow: l.flow,
		streams: map[uint32]*Stream{}, sendWindow: defaultWindow, peerWindow: defaultWindow,
	}
	c.input.decoder = hpack.NewDecoder(headerTableSize, nil)
	c.mu.Lock()
	defer c.mu.Unlock()
	added, late := l.server.add(c, l.config.Connections)
	if !added {
		_ = transport(nc).Close()
		return
	}
	defer contain.Handle(c.end)
	c.moveTo(l)
	c.queueSettings()
	c.becameIdle()
	c.setDeadline(&c.frameBy, after(min(settingsTimeout, l.greetingTimeout())))
	if state := c.tlsState(); state != nil && !adequate(state) {
		c.end(malformed(http2.ErrCodeInadequateSecurity, "HTTP/2 needs TLS 1.2 or later, with an ephemeral key and an AEAD cipher"))
		return
	}
	if late {
		c.goAway()
	}
	contain.Warm(c.read)
}

func adequate(state *tls.ConnectionState) bool {
	name := tls.CipherSuiteName(state.CipherSuite)
	aead := strings.Contains(name, "_GCM_") || strings.Contains(name, "_POLY1305")
	return state.Version >= tls.VersionTLS13 || state.Version == tls.VersionTLS12 && aead && strings.Contains(name, "_ECDHE_")
}

// tlsState returns nil without TLS.
func (c *conn) tlsState() *tls.ConnectionState {
	if secure, ok := c.net.(tlsStater); ok {
		return new(secure.ConnectionState())
	}
	return nil
}

func (c *conn) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

// unlocked is for a caller that holds the lock.
func (c *conn) unlocked(f func()) {
	c.mu.Unlock()
	defer c.mu.Lock()
	f()
}

// followHome is called by the reader before each request.
func (c *conn) followHome() {
	if home := c.server.home(); home != nil && home != c.home {
		c.locked(func() {
			if c.phase != closed {
				c.report(http.StateClosed)
				c.moveTo(home)
			}
		})
	}
}

// moveTo needs the lock. To the Listener's hooks, the connection is a new one.
func (c *conn) moveTo(home *Listener) {
	c.home, c.ctx = home, home.baseContext(c.net)
	if hook := home.http.ConnContext; hook != nil {
		c.ctx = hook(c.ctx, handle{c.net, c})
	}
	c.report(http.StateNew)
	if c.active > 0 {
		c.report(http.StateActive)
	}
}

// report needs the lock. If another module's hook panics, the connection ends, but not before
// the caller has finished what it was doing.
func (c *conn) report(state http.ConnState) {
	if hook := c.home.http.ConnState; hook != nil {
		h := handle{c.net, c}
		defer contain.Handle(func(error) { _ = h.Close() })
		hook(h, state)
	}
}

// A handle is the connection as hooks see it. The poller would not notice a Close that
// went straight to the socket.
type handle struct {
	net.Conn
	conn *conn
}

// Serves reports whether a connection that a hook is given is one of this server's.
func Serves(nc net.Conn) bool {
	_, ok := nc.(handle)
	return ok
}

// GoesOn reports whether a connection that ConnState is told has closed is only passing to another
// Listener. It is for that hook alone, which runs under the lock.
func GoesOn(nc net.Conn) bool {
	h, ok := nc.(handle)
	return ok && h.conn.phase != closed
}

// GoAway tells the peer to make its further requests elsewhere. A hook must not call it.
func (h handle) GoAway() { h.conn.drain() }

// NetConn returns the connection as it was accepted.
func (h handle) NetConn() net.Conn { return h.Conn }

// Close does not take the lock itself, because a hook may be running under it.
func (h handle) Close() error {
	contain.Go(func() { h.conn.fail(net.ErrClosed) })
	return nil
}

// becameIdle needs the lock, and is called when active has become zero.
func (c *conn) becameIdle() {
	switch c.phase {
	case serving:
		c.setDeadline(&c.idleAt, after(c.home.http.IdleTimeout))
	case draining:
		c.setDeadline(&c.closeAt, after(closeDelay))
	}
}

// setDeadline needs the lock. The timer is only ever moved forward, so that a busy
// connection seldom touches it.
func (c *conn) setDeadline(which *instant, at instant) {
	*which = at
	if earlier(c.timerAt, at) == c.timerAt || c.phase == closed {
		return
	}
	c.timerAt = at
	if c.timer == nil {
		c.timer = contain.After(at.left(), c.checkDeadlines)
	} else {
		c.timer.Reset(at.left())
	}
}

// stopUnneededTimer needs the lock. Without it, all the connections that one event was written to
// would each start a goroutine at the same moment, only to find nothing due.
func (c *conn) stopUnneededTimer() {
	if c.timerAt != 0 && cmp.Or(c.frameBy, c.writeBy, c.idleAt, c.closeAt) == 0 {
		c.timer.Stop()
		c.timerAt = 0
	}
}

func (c *conn) checkDeadlines() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timer, c.timerAt = nil, 0
	switch {
	case c.closeAt.passed() && c.writing && (c.phase == draining || c.phase == flushing):
		c.abandon(flushing)
		c.closeAt = after(closeDelay)
	case c.closeAt.passed():
		c.close()
	case c.frameBy.passed():
		c.end(errSlowFrame)
	case c.writeBy.passed():
		c.reviewBlockedWrite()
	case c.idleAt.passed():
		c.idleAt = 0
		c.goAway()
	}
	for _, deadline := range []*instant{&c.frameBy, &c.writeBy, &c.idleAt, &c.closeAt} {
		c.setDeadline(deadline, *deadline)
	}
}

// drain tells the peer to make its further requests elsewhere.
func (c *conn) drain() { c.locked(c.goAway) }

// goAway is drain for a caller that holds the lock.
func (c *conn) goAway() {
	if c.phase != serving {
		return
	}
	c.phase, c.idleAt = draining, 0
	c.queueGoAway(http2.ErrCodeNo, "")
	c.flushSoon()
	if c.active == 0 {
		c.becameIdle()
	}
}

func (c *conn) hurry(patience time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.hadDetached {
		return
	}
	c.patience = patience
	if c.writing {
		c.setDeadline(&c.writeBy, after(patience))
	}
}

// fail ends the connection and all its streams.
func (c *conn) fail(err error) { c.locked(func() { c.end(err) }) }

// end is fail for a caller that holds the lock. The peer is told of an offence first.
func (c *conn) end(err error) {
	o, ok := errors.AsType[*offence](err)
	if !ok {
		c.close()
		return
	}
	if c.phase >= failed {
		return
	}
	totals.dropped[o.reason].Add(1)
	home := c.home
	contain.Go(func() { home.logf("http2: closing the connection from %s: %s", c.remote, o.text) })
	c.queueGoAway(o.code, o.text)
	c.flushSoon()
	c.abandon(failed)
	c.setDeadline(&c.closeAt, after(closeDelay))
}

// abandon needs the lock.
func (c *conn) abandon(next phase) {
	c.phase, c.frameBy, c.idleAt, c.closeAt = next, 0, 0, 0
	for _, s := range c.streams {
		s.close(errConnClosed)
	}
	c.relieved.Broadcast()
}

// close needs the lock.
func (c *conn) close() {
	if c.phase == closed {
		return
	}
	c.abandon(closed)
	if c.timer != nil {
		c.timer.Stop()
	}
	c.report(http.StateClosed)
	// TLS writes a last record, which may have to wait.
	contain.Warm(func() {
		_ = c.net.Close()
		c.server.remove(c)
	})
}
