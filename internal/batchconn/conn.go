// Package batchconn makes an HTTP/2 connection take fewer system calls.
//
// Go's server writes to the socket whenever it has no further frame in hand,
// which with many streams is after nearly every frame, and it reads each frame's
// header and body separately. grpc-go batches both.
package batchconn

import (
	"net"
	"runtime"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

const (
	// maxPending is how much may wait to be sent.
	maxPending = 16 << 10
	// maxYields is how often the flusher lets others add to a batch that is
	// still growing. When nothing else is running, a yield takes no time.
	maxYields = 4
	// closeTimeout bounds the sending of what is pending at Close.
	closeTimeout = time.Second

	// An idle connection reads into a small buffer of its own. One whose reads
	// fill that borrows a large one.
	idleRead = 256
	busyRead = 16 << 10
)

var (
	batches     = sync.Pool{New: func() any { return new([]byte) }}
	readBuffers = sync.Pool{New: func() any { return new([busyRead]byte) }}
)

// A Conn takes one reader and one writer at a time. A write that fails closes the
// connection, and may be reported only by the next one.
type Conn struct {
	net.Conn

	// unread is in small or large.
	unread  []byte
	readErr error
	small   [idleRead]byte
	large   *[busyRead]byte
	busy    bool

	mu sync.Mutex
	// changed tells of the end of flushing or of sending.
	changed sync.Cond
	pending *[]byte
	// flushing is true while a goroutine is to send pending, and sending while one
	// writes to the socket.
	flushing, sending bool
	err               error
}

// Wrap returns conn with batched reads and writes.
func Wrap(conn net.Conn) *Conn {
	c := &Conn{Conn: conn}
	c.changed.L = &c.mu
	return c
}

func (c *Conn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		if c.readErr != nil {
			err := c.readErr
			c.readErr = nil
			return 0, err
		}
		buf := c.buffer()
		if len(p) >= len(buf) {
			return c.Conn.Read(p)
		}
		var n int
		n, c.readErr = c.Conn.Read(buf)
		c.unread, c.busy = buf[:n], n >= idleRead
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	if n == 0 && c.readErr != nil {
		return c.Read(p)
	}
	return n, nil
}

func (c *Conn) buffer() []byte {
	if c.busy {
		if c.large == nil {
			c.large = readBuffers.Get().(*[busyRead]byte)
		}
		return c.large[:]
	}
	if c.large != nil {
		readBuffers.Put(c.large)
		c.large, c.unread = nil, nil
	}
	return c.small[:]
}

func (c *Conn) size() int {
	if c.pending == nil {
		return 0
	}
	return len(*c.pending)
}

func (c *Conn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.size()+len(p) > maxPending {
		// This is worth a system call of its own, and is sent from where it is.
		for c.sending {
			c.changed.Wait()
		}
		c.send(p)
	} else if c.err == nil {
		if c.pending == nil {
			c.pending = batches.Get().(*[]byte)
		}
		*c.pending = append(*c.pending, p...)
		if !c.flushing {
			c.flushing = true
			contain.Go(c.flush)
		}
	}
	if c.err != nil {
		return 0, c.err
	}
	return len(p), nil
}

func (c *Conn) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.pending != nil && c.err == nil {
		for seen, yields := 0, 0; c.size() > seen && yields < maxYields; yields++ {
			seen = c.size()
			c.mu.Unlock()
			runtime.Gosched()
			c.mu.Lock()
		}
		for c.sending {
			c.changed.Wait()
		}
		if c.pending != nil {
			c.send(nil)
		}
	}
	c.flushing = false
	c.changed.Broadcast()
}

// send writes what is pending and then p, and lets go of the lock meanwhile.
func (c *Conn) send(p []byte) {
	if c.err != nil {
		return
	}
	batch := c.pending
	c.pending, c.sending = nil, true
	c.mu.Unlock()
	var err error
	switch {
	case batch == nil:
		_, err = c.Conn.Write(p)
	case p == nil:
		_, err = c.Conn.Write(*batch)
	default:
		_, err = (&net.Buffers{*batch, p}).WriteTo(c.Conn)
	}
	if batch != nil {
		*batch = (*batch)[:0]
		batches.Put(batch)
	}
	if err != nil {
		_ = c.Conn.Close()
	}
	c.mu.Lock()
	c.sending, c.err = false, err
	c.changed.Broadcast()
}

// Close sends what is pending first: it may be the connection's last words.
func (c *Conn) Close() error {
	_ = c.SetWriteDeadline(time.Now().Add(closeTimeout))
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.flushing || c.sending {
		c.changed.Wait()
	}
	c.err = net.ErrClosed
	return c.Conn.Close()
}
