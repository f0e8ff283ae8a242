// Package moving has clients connect again, so that a balancer can give them to another proxy.
//
// GOAWAY alone moves nobody, since a watch or a keep-alive stream stays on its old connection for good.
// So a Connection knows those streams, and ends them with Unavailable, after which etcd's clients open
// them again and miss nothing. Other calls finish where they are, and then the connection closes.
//
// Each client that moves costs a handshake and a login. So whatever moves many spreads them over time.
package moving

import (
	"iter"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// idleGrace is how long a connection that cannot be sent GOAWAY has to finish its streams.
const idleGrace = time.Second

var errMoved = status.Error(codes.Unavailable, "etcd_proxy: the connection is being closed; connect again")

// A Connection is one that a server has accepted.
type Connection struct {
	// Net is nil if the connection is known only by its one stream, as over HTTP/3 or a WebSocket.
	Net      net.Conn
	Clients  account.Connection
	openedAt time.Time

	// mu guards the rest.
	mu      sync.Mutex
	streams []heldStream
	// due is whether it is about to be shed, and leaving whether the client has been told to go.
	due, leaving bool
	// idle is whether it has no request, as far as the server says.
	idle bool
}

type heldStream struct {
	*rpc.Stream
	handler *Handler
}

// open holds each *Connection by its net.Conn, or by its *rpc.Stream.
var open sync.Map

// Open returns the Connection of conn, which is new unless that is open already. conn must be comparable.
func Open(conn net.Conn) *Connection {
	c, _ := open.LoadOrStore(conn, &Connection{Net: conn, openedAt: time.Now()})
	return c.(*Connection)
}

// Closed undoes Open.
func Closed(conn net.Conn) {
	if c, ok := open.LoadAndDelete(conn); ok {
		c.(*Connection).Clients.Close()
	}
}

// SetIdle is for a connection that cannot be sent GOAWAY.
func SetIdle(conn net.Conn, idle bool) {
	if found, ok := open.Load(conn); ok {
		c := found.(*Connection)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.idle = idle
	}
}

// All yields the open connections of the process.
func All() iter.Seq[*Connection] {
	return func(yield func(*Connection) bool) {
		open.Range(func(_, c any) bool { return yield(c.(*Connection)) })
	}
}

// Hold has a move end a stream, which must have its consumer. If the client has been told to go, that
// is at once. c may be nil.
func (c *Connection) Hold(stream *rpc.Stream, handler *Handler) {
	if c == nil || c.Clients.Closed() {
		c = &Connection{openedAt: time.Now()}
		open.Store(stream, c)
	}
	stream.Defer(func(*status.Status) { c.release(stream) })
	c.mu.Lock()
	c.streams = append(c.streams, heldStream{stream, handler})
	leaving := c.leaving
	c.mu.Unlock()
	if leaving {
		stream.Abort(errMoved)
	}
}

func (c *Connection) release(stream *rpc.Stream) {
	if c.Net == nil {
		open.Delete(stream)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// The order does not matter, so the last fills the gap.
	i, last := slices.IndexFunc(c.streams, func(s heldStream) bool { return s.Stream == stream }), len(c.streams)-1
	c.streams[i] = c.streams[last]
	c.streams = slices.Delete(c.streams, last, last+1)
}

func (c *Connection) held() []heldStream {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.streams)
}

// Leaving reports whether the client has been told to go. c may be nil.
func (c *Connection) Leaving() bool {
	if c == nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.leaving
}

// GoAway tells the client to make its further calls on a new connection. Go's own server can say that
// only with a reply, so there the handler asks Leaving, and a connection that falls idle is closed.
func (c *Connection) GoAway() {
	c.mu.Lock()
	told := c.leaving
	c.leaving = true
	c.mu.Unlock()
	if own, ok := c.Net.(interface{ GoAway() }); ok {
		own.GoAway()
	} else if c.Net != nil && !told {
		contain.After(idleGrace, c.closeIfIdle)
	}
}

func (c *Connection) closeIfIdle() {
	c.mu.Lock()
	idle := c.idle
	c.mu.Unlock()
	if idle {
		_ = c.Net.Close()
	}
}

// Move is GoAway, and ends the streams that would keep the client here.
func (c *Connection) Move() {
	c.GoAway()
	for _, stream := range c.held() {
		stream.Abort(errMoved)
	}
}
