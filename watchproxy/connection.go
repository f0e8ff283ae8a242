package watchproxy

import (
	"sync"
	"sync/atomic"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
)

// connections are the client connections that have a watch stream.
type connections struct {
	mu   sync.Mutex
	open map[uint64]*connection
}

func (cs *connections) join(h *hub.Hub, id uint64) *connection {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	c := cs.open[id]
	if c == nil {
		c = new(connection)
		c.wake = c.startWriter
		c.Conn = h.Connect(c.wake)
		cs.open[id] = c
	}
	c.streams++
	return c
}

func (cs *connections) leave(id uint64) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.open[id].streams--; cs.open[id].streams == 0 {
		delete(cs.open, id)
	}
}

// A connection has a writer while there is something to send.
//
// A write blocks for as long as its own stream's client does not read, so another writer must
// stand in for the connection's other streams. A detached call says when that is needed. For
// any other it has to be assumed.
type connection struct {
	*hub.Conn
	// wake starts a writer.
	wake func()
	// streams is guarded by the lock of connections.
	streams int
	// starting is whether a writer has been started, and has yet to look at the queue.
	starting atomic.Bool
}

func (c *connection) startWriter() {
	if !c.starting.Swap(true) {
		contain.Warm(c.write)
	}
}

func (c *connection) write() {
	c.starting.Store(false)
	for batch := c.Take(nil); batch != nil; batch = c.Take(batch) {
		batch.Send()
	}
}
