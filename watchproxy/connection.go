package watchproxy

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
)

// writerPatience is how long a connection's streams wait for a writer that is stuck.
const writerPatience = 2 * time.Millisecond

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
		if cs.open == nil {
			cs.open = map[uint64]*connection{}
		}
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

// A connection has one writer, which exists while there is something to send.
//
// With net/http a write blocks for as long as its own stream's client does not read. So
// when streams wait and the writer does not come back, it is written off, and ends after
// that write. Twice as many take its place, which soon gets past any number of stalled
// streams.
type connection struct {
	*hub.Conn
	// streams is guarded by the lock of connections.
	streams int
	// batches counts those that have been taken.
	batches atomic.Uint64
	// shift changes when the writers are written off.
	shift atomic.Uint64

	mu      sync.Mutex
	writers int
	// woken is whether there has been a wake since a writer last found nothing.
	woken bool
	// watching is whether check is due. batches stood at seen when that began.
	watching bool
	seen     uint64
	timer    *time.Timer
}

func (c *connection) wake() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.writers == 0 {
		c.hire(1)
	} else {
		c.woken = true
		c.watch()
	}
}

// hire and watch need c.mu.
func (c *connection) hire(writers int) {
	shift := c.shift.Add(1)
	c.writers = writers
	for range writers {
		contain.Go(func() { c.write(shift) })
	}
}

func (c *connection) watch() {
	if c.watching {
		return
	}
	if c.watching, c.seen = true, c.batches.Load(); c.timer == nil {
		c.timer = contain.After(writerPatience, c.check)
	} else {
		c.timer.Reset(writerPatience)
	}
}

func (c *connection) check() {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch c.watching = false; {
	case c.writers == 0 || !c.Waiting():
	case c.batches.Load() == c.seen:
		c.hire(2 * c.writers)
	default:
		c.watch()
	}
}

func (c *connection) write(shift uint64) {
	for sent := (*hub.Batch)(nil); ; {
		batch, others := c.Take(sent)
		if sent = batch; batch == nil {
			if c.rest(shift) {
				return
			}
			continue
		}
		if c.batches.Add(1); others {
			c.mu.Lock()
			c.watch()
			c.mu.Unlock()
		}
		if batch.Send(); c.shift.Load() != shift {
			c.Return(batch)
			return
		}
	}
}

// rest reports whether a writer that has found nothing may end.
func (c *connection) rest(shift uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.shift.Load() != shift:
	case c.woken:
		c.woken = false
		return false
	default:
		c.writers--
	}
	return true
}
