package h2

import (
	"cmp"
	"encoding/binary"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/net/http2"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// Frames are appended to a connection's buffer under its lock. A goroutine that flushes
// takes the buffer, and writes it without the lock, while others fill the next one. It writes
// only once: what has come meanwhile is left to a goroutine in the background. So a lone reply
// costs one system call and no hand-over, and many replies share their calls.
//
// All methods in this file need the lock.

var outputs = sync.Pool{New: func() any { return new([]byte) }}

func (c *conn) pending() int {
	if c.out == nil {
		return 0
	}
	return len(*c.out)
}

func (c *conn) queue(kind http2.FrameType, flags http2.Flags, id uint32, payload []byte) {
	if c.phase >= failed {
		return
	}
	if c.out == nil {
		c.out = outputs.Get().(*[]byte)
	}
	out := binary.BigEndian.AppendUint32(*c.out, uint32(len(payload))<<8|uint32(kind))
	out = binary.BigEndian.AppendUint32(append(out, byte(flags)), id)
	*c.out = append(out, payload...)
}

// queueNumber queues a frame that holds one number, and has the reader send it.
func (c *conn) queueNumber(kind http2.FrameType, id, number uint32) {
	c.queue(kind, 0, id, binary.BigEndian.AppendUint32(make([]byte, 0, 4), number))
	c.flushBy = longAgo
}

func (c *conn) queueReset(id uint32, code http2.ErrCode) {
	c.queueNumber(http2.FrameRSTStream, id, uint32(code))
	c.lastReset = id
	c.overhead.inFlight = min(c.overhead.inFlight+int(c.flow.streamWindow), int(c.flow.connWindow))
}

func (c *conn) queueGoAway(code http2.ErrCode, text string) {
	payload := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, c.lastServed), uint32(code))
	c.queue(http2.FrameGoAway, 0, 0, append(payload, text...))
}

func (c *conn) queueSettings() {
	var payload []byte
	for _, s := range []http2.Setting{
		{ID: http2.SettingMaxConcurrentStreams, Val: uint32(c.flow.streams)},
		{ID: http2.SettingInitialWindowSize, Val: uint32(c.flow.streamWindow)},
		{ID: http2.SettingMaxFrameSize, Val: maxFrameSize},
		{ID: http2.SettingMaxHeaderListSize, Val: uint32(c.maxHeaderList())},
	} {
		payload = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(payload, uint16(s.ID)), s.Val)
	}
	c.queue(http2.FrameSettings, 0, 0, payload)
	c.queueNumber(http2.FrameWindowUpdate, 0, uint32(c.flow.connWindow-defaultWindow))
}

func (c *conn) queueHeaders(id uint32, block []byte, endsStream bool) {
	kind, flags := http2.FrameHeaders, http2.Flags(0)
	if endsStream {
		flags = http2.FlagHeadersEndStream
	}
	for ; len(block) > maxFrameSize; block = block[maxFrameSize:] {
		c.queue(kind, flags, id, block[:maxFrameSize])
		kind, flags = http2.FrameContinuation, 0
	}
	c.queue(kind, flags|http2.FlagHeadersEndHeaders, id, block)
	c.overhead.earn(0)
}

// flush writes what is queued, unless another goroutine will. It lets go of the lock.
func (c *conn) flush() {
	if c.claimSocket() {
		c.writeOnce()
	}
}

// flushReply is flush, after the connection's other handlers have had a chance to add theirs.
func (c *conn) flushReply() {
	if !c.claimSocket() {
		return
	}
	if c.handlers > 1 {
		c.unlocked(runtime.Gosched)
	}
	c.writeOnce()
}

// flushSoon has what is queued written in the background.
func (c *conn) flushSoon() {
	if c.claimSocket() {
		contain.Warm(c.writeAll)
	}
}

func (c *conn) claimSocket() bool {
	if c.writing || c.out == nil {
		return false
	}
	c.writing = true
	return true
}

func (c *conn) writeOnce() {
	c.write()
	c.writing = false
	c.flushSoon()
}

// writeAll takes the lock itself.
func (c *conn) writeAll() {
	defer contain.Handle(c.fail)
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.out != nil {
		c.write()
	}
	c.writing = false
}

func (c *conn) write() {
	out := c.out
	c.out, c.flushBy = nil, 0
	c.callNextSender()
	c.relieved.Broadcast()

	var err error
	if c.phase != closed {
		c.setDeadline(&c.writeBy, after(cmp.Or(c.patience, c.home.config.WriteIdle)))
		c.unlocked(func() { _, err = c.net.Write(*out) })
		c.writeBy = 0
		c.stopUnneededTimer()
	}
	if *out = (*out)[:0]; cap(*out) <= 2*maxOutput {
		outputs.Put(out)
	}
	if err != nil {
		c.close()
	}
}

// reviewBlockedWrite is called when a write has waited until writeBy.
//
// That does not show that the peer has stopped: the kernel wakes a writer only when a third of a
// buffer of megabytes has left, which takes a slow reader minutes. So, as in net/http, each stream
// has its own deadline or none, and the connection lasts while one of them is open. TCP finds a
// peer that is dead.
func (c *conn) reviewBlockedWrite() {
	for _, s := range c.streams {
		if s.writeDeadline.passed() {
			s.reset(http2.ErrCodeInternal, os.ErrDeadlineExceeded)
		}
	}
	if len(c.streams) > 0 && c.patience == 0 {
		c.writeBy = after(c.home.config.WriteIdle)
		return
	}
	c.end(errNotReading)
	c.close()
}

// hasRoom reports whether a response body may be queued.
func (c *conn) hasRoom() bool { return c.sendWindow > 0 && c.pending() < maxOutput }

// callNextSender wakes only the first in line, which calls the next when it has had its turn.
func (c *conn) callNextSender() {
	if c.senders != nil && c.hasRoom() {
		c.senders.Front().Value.(*Stream).changed.Broadcast()
	}
}

// await lets go of the lock until the signal or the deadline.
func (c *conn) await(signal *wake.Signal, deadline instant) {
	changed := signal.Next()
	c.mu.Unlock()
	defer c.mu.Lock()
	if deadline == 0 {
		<-changed
		return
	}
	timer := time.NewTimer(deadline.left())
	defer timer.Stop()
	select {
	case <-changed:
	case <-timer.C:
	}
}
