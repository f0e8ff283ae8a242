package h2

import (
	"bytes"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

const (
	// A connection is busy while its input comes at least once in linger. Its reader then
	// waits for more, and the answer to a PING waits as long for a reply to ride with.
	// gRPC clients ping after nearly every message that they get.
	linger = 50 * time.Millisecond
	// maxLingering bounds the readers that wait so, each with a stack and a buffer.
	maxLingering = 512

	// A reader starts with the small buffer, and takes the large one if a frame needs it.
	smallInput = 4 << 10
	largeInput = 2 * (frameHeaderSize + maxFrameSize)

	// startBatch is how many streams a reader may get ready before it starts them. Waiting
	// lets a handler find its request's body already there.
	startBatch = 8
)

// input is what a connection keeps from one reader to the next.
type input struct {
	decoder *hpack.Decoder
	// partial is the start of a frame, and block a header block that has not ended, or nil.
	partial []byte
	block   *headerBlock
	// lastAt is when bytes last came.
	lastAt      instant
	sawSettings bool
	// watched is whether the poller knows the connection.
	watched bool
}

// A reader is the memory for reading a connection, which a parked one does not hold.
type reader struct {
	// buf is the input that has not been handled. It starts at the start of small or large.
	buf   []byte
	small [smallInput]byte
	large *[largeInput]byte

	// framer parses the one frame in frame, and keeps nothing of a connection's.
	framer *http2.Framer
	frame  bytes.Reader
	fields fieldList
	// starts are the streams that need a goroutine.
	starts []func()
	// lingers is whether it is counted in lingering.
	lingers bool
}

var (
	readers = sync.Pool{New: func() any {
		r := new(reader)
		r.framer = http2.NewFramer(nil, &r.frame)
		r.framer.AllowIllegalReads = true // The order of frames is a connection's to check.
		r.framer.SetReuseFrames()
		return r
	}}
	largeInputs = sync.Pool{New: func() any { return new([largeInput]byte) }}
	lingering   atomic.Int32
)

// keep moves rest to the front of a buffer that has room for more.
func (r *reader) keep(rest []byte) {
	if r.large == nil && len(rest) >= smallInput {
		r.large = largeInputs.Get().(*[largeInput]byte)
	}
	if r.large == nil {
		r.buf = append(r.small[:0], rest...)
	} else {
		r.buf = append(r.large[:0], rest...)
	}
}

func (r *reader) mayLinger() bool {
	if !r.lingers {
		if r.lingers = lingering.Add(1) <= maxLingering; !r.lingers {
			lingering.Add(-1)
		}
	}
	return r.lingers
}

func (r *reader) startStreams() {
	for _, run := range r.starts {
		streamGate.start(run)
	}
	clear(r.starts)
	r.starts = r.starts[:0]
}

func (r *reader) release() {
	r.startStreams()
	if r.lingers {
		lingering.Add(-1)
	}
	if r.large != nil {
		largeInputs.Put(r.large)
	}
	r.frame.Reset(nil)
	r.buf, r.large, r.lingers = nil, nil, false
	readers.Put(r)
}

// read handles a connection's input, and parks it when there is no more.
func (c *conn) read() {
	defer contain.Handle(c.fail)
	if err := c.readAvailable(); err != nil {
		c.fail(err)
		return
	}
	again := c.input.watched
	c.input.watched = true
	c.parked.Store(true)
	if !c.server.poller.watch(transport(c.net), c.id, again) {
		c.parked.Store(false)
		contain.Go(c.awaitByte)
	}
}

// awaitByte parks a connection without the poller. It has a goroutine of its own, so that
// the stack which waits is a small one.
func (c *conn) awaitByte() {
	defer contain.Handle(c.fail)
	_ = c.net.SetReadDeadline(time.Time{})
	first := make([]byte, 1)
	n, err := c.net.Read(first)
	if n == 0 && err != nil {
		c.fail(err)
		return
	}
	c.input.partial = append(c.input.partial, first[:n]...)
	readerGate.start(c.read)
}

// readAvailable returns nil after a read that has timed out. Only that shows that TLS holds
// no whole record, which the poller could not see.
func (c *conn) readAvailable() error {
	r := readers.Get().(*reader)
	defer r.release()
	r.keep(c.input.partial)
	c.input.partial = nil

	var readErr error
	for patient := true; ; {
		if err := c.handleFrames(r); err != nil {
			return err
		}
		timedOut := errors.Is(readErr, os.ErrDeadlineExceeded)
		if readErr != nil && !timedOut {
			return readErr
		}
		deadline, err := c.beforeRead(patient && !timedOut, len(r.buf) > 0)
		if err != nil {
			return err
		}
		if timedOut {
			c.input.partial = append([]byte(nil), r.buf...)
			return nil
		}

		_ = c.net.SetReadDeadline(deadline.time())
		var n int
		n, readErr = c.net.Read(r.buf[len(r.buf):cap(r.buf)])
		if n > 0 {
			r.buf = r.buf[:len(r.buf)+n]
			at := now()
			patient = at < c.input.lastAt.add(linger) && r.mayLinger()
			c.input.lastAt = at
		}
	}
}

// handleFrames handles the whole frames in the buffer, and leaves the rest there.
func (c *conn) handleFrames(r *reader) error {
	rest := r.buf
	for len(rest) >= frameHeaderSize {
		size := frameHeaderSize + (int(rest[0])<<16 | int(rest[1])<<8 | int(rest[2]))
		if size > frameHeaderSize+maxFrameSize {
			return malformed(http2.ErrCodeFrameSize, "a frame is larger than SETTINGS allow")
		}
		if len(rest) < size {
			break
		}
		if len(r.starts) > startBatch {
			r.startStreams()
		}
		r.frame.Reset(rest[:size])
		if err := c.handleFrame(r); err != nil {
			return err
		}
		rest = rest[size:]
	}
	r.keep(rest)
	r.startStreams()
	return nil
}

// beforeRead sends what is due, waits until the connection may be read, and returns the
// deadline for that. midFrame says that a part of a frame has come.
func (c *conn) beforeRead(patient, midFrame bool) (instant, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.flushBy != 0 && (!patient || c.flushBy.passed()) {
		c.flush()
		// If another goroutine is writing, it goes on with this. A deadline that stayed in the past
		// would keep the socket from being read at all.
		c.flushBy = 0
	}
	if err := c.pauseWhileFull(); err != nil {
		return 0, err
	}
	unfinished := midFrame || c.input.block != nil
	if unfinished && c.frameBy == 0 {
		c.setDeadline(&c.frameBy, after(c.home.config.Stall))
	}
	if !patient {
		return longAgo, nil
	}
	return earlier(c.flushBy, after(linger)), nil
}

// pauseWhileFull needs the lock, and lets go of it while it waits.
func (c *conn) pauseWhileFull() error {
	for c.phase < failed {
		var recheckAt instant
		if c.overBudget() {
			recheckAt = after(budgetRecheck)
		} else if c.pending() < maxBacklog {
			return nil
		}
		c.frameBy = 0
		c.flushSoon()
		c.await(&c.relieved, recheckAt)
	}
	return errConnClosed
}
