package hub

import (
	"unique"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A Conn is the streams of one client connection. They share a shard, and a queue of
// those that have something to send.
type Conn struct {
	shard *shard
	wake  func()
	// first and last are the ends of the queue, which is linked through Stream.nextReady.
	first, last *Stream
}

// Connect returns a Conn, which needs no closing. wake is called, without a lock,
// whenever Take has something again. It must not block.
func (h *Hub) Connect(wake func()) *Conn {
	return &Conn{shard: h.shards[h.connected.Add(1)%uint64(len(h.shards))], wake: wake}
}

// Open starts a stream, unless the mirror is out of order.
func (c *Conn) Open(client Client, opts Options) (s *Stream, err error) {
	err = contain.ErrPanic
	c.shard.locked(func() {
		if err = c.shard.fault; err == nil {
			s = c.add(client, opts)
		}
	})
	return s, err
}

func (c *Conn) add(client Client, opts Options) *Stream {
	sh := c.shard
	s := &Stream{options: unique.Make(opts), shard: sh, conn: c, client: client, number: uint32(len(sh.streams))}
	if last := len(sh.spare) - 1; last >= 0 {
		s.number, sh.spare = sh.spare[last], sh.spare[:last]
		sh.streams[s.number] = s
	} else {
		sh.streams = append(sh.streams, s)
	}
	return s
}

// Take returns the batch of the stream whose turn it is, or nil. It takes back the last
// batch, unless that is nil. Several goroutines may take at once, but a stream has only one
// batch out at a time.
func (c *Conn) Take(sent *Batch) (next *Batch) {
	for again := true; again; sent = nil {
		again = false
		c.exchange(sent, func() {
			for next == nil && c.first != nil && c.shard.spend() {
				next = c.pop().takeBatch()
			}
			if next != nil {
				next.othersWait = c.first != nil
			}
			again = next == nil && c.first != nil
		})
	}
	return next
}

// exchange takes back a batch, and then runs f.
func (c *Conn) exchange(sent *Batch, f func()) {
	if sent == nil {
		c.shard.locked(f)
		return
	}
	s, cost := sent.stream, sent.cost
	sent.recycle()
	defer s.changed.Broadcast()
	if !c.shard.locked(func() { s.sent(cost); f() }) {
		c.shard.mu.Lock()
		defer c.shard.mu.Unlock()
		s.sending = false
	}
}

func (c *Conn) push(s *Stream) {
	if s.ready = true; c.first == nil {
		c.first = s
	} else {
		c.last.nextReady = s
	}
	c.last = s
}

func (c *Conn) pop() *Stream {
	s := c.first
	if c.first, s.nextReady, s.ready = s.nextReady, nil, false; c.first == nil {
		c.last = nil
	}
	return s
}
