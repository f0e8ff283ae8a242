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
// With net/http a write blocks for as long as its own stream's client does not read. So a
// writer that leaves other streams waiting first has another stand in for it.
type connection struct {
	*hub.Conn
	// streams is guarded by the lock of connections.
	streams int
	// starting is whether a writer has been started, and has yet to look at the queue.
	starting atomic.Bool
}

func (c *connection) wake() {
	if !c.starting.Swap(true) {
		contain.Go(c.write)
	}
}

func (c *connection) write() {
	c.starting.Store(false)
	for batch, others := c.Take(nil); batch != nil; batch, others = c.Take(batch) {
		if others {
			c.wake()
		}
		batch.Send()
	}
}
