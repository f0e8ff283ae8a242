package h2

import (
	"container/list"
	"context"
	"errors"
	"net/http"
	"os"
	"time"

	"golang.org/x/net/http2"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// returnAfter is how many request bytes are read before the peer is told that it may send
// them again.
const returnAfter = StreamWindow / 4

var errStreamEnded = errors.New("the response has ended")

// A Stream is one request and its response. All but conn and id is guarded by its
// connection's lock, which the methods in this file need.
type Stream struct {
	conn *conn
	id   uint32

	// unreturned counts the request bytes that have been read, and that the peer may not send again yet.
	unreturned int32
	// inErr follows the bytes of in, unless it is nil.
	in    inbox
	inErr error
	// unreadSince is when in last became non-empty, or was last read.
	unreadSince instant
	// expected is what the request's Content-Length has left, or -1.
	expected int64
	trailer  http.Header

	// head is the response's header, until it is sent.
	head []byte
	// sendCredit is what the peer has added to the stream's window, less what has been sent.
	sendCredit int64

	readDeadline, writeDeadline instant
	// changed tells a read or a write that is waiting to look again.
	changed wake.Signal

	// err is nil until the stream closes, and cancel is called then.
	err    error
	cancel context.CancelCauseFunc

	// owner is nil unless the stream has been detached. running is whether the handler or the
	// owner has a goroutine, and again whether the owner must be run once more after that.
	owner          Owner
	running, again bool
	// peerEnded is whether the request is whole, and answered whether head has been sent.
	peerEnded, answered bool
}

func (s *Stream) sendWindow() int64 { return s.conn.peerWindow + s.sendCredit }

// take reads without waiting.
func (s *Stream) take(p []byte) (int, error) {
	if s.in.len() == 0 {
		return 0, s.inErr
	}
	n := s.in.take(p)
	if n > 0 && s.in.len() > 0 {
		s.unreadSince = now()
	}
	s.conn.addUnread(-n)
	s.giveBack(n)
	return n, nil
}

// giveBack lets the peer send so many more bytes on the stream.
func (s *Stream) giveBack(size int) {
	c := s.conn
	if s.unreturned += int32(size); s.unreturned >= returnAfter && !s.peerEnded {
		c.queueNumber(http2.FrameWindowUpdate, s.id, uint32(s.unreturned))
		c.flushSoon()
		s.unreturned = 0
	}
	c.giveBack(size)
}

// giveBack lets the peer send so many more bytes on the connection.
func (c *conn) giveBack(size int) {
	if c.unreturned += size; c.unreturned >= returnAfter {
		c.queueNumber(http2.FrameWindowUpdate, 0, uint32(c.unreturned))
		c.flushSoon()
		c.unreturned = 0
	}
}

// stopReading drops the request's bytes, and those that are still to come.
func (s *Stream) stopReading(err error) {
	if size := s.in.len(); size > 0 {
		s.conn.addUnread(-size)
		s.conn.giveBack(size)
	}
	s.in.drop()
	s.inErr = err
	s.changed.Broadcast()
}

// setDeadline starts no timer: a read or a write has one while it waits, and looks at the
// deadline before it does anything. Caddy moves both deadlines around every call.
func (s *Stream) setDeadline(which *instant, t time.Time) {
	*which = instantOf(t)
	s.enforceWriteDeadline()
	s.changed.Broadcast()
}

func (s *Stream) enforceReadDeadline() {
	if s.inErr == nil && s.readDeadline.passed() {
		s.stopReading(os.ErrDeadlineExceeded)
	}
}

// enforceWriteDeadline leaves out a detached stream, whose deadline only limits its waits.
func (s *Stream) enforceWriteDeadline() {
	if s.owner == nil && s.writeDeadline.passed() {
		s.reset(http2.ErrCodeInternal, os.ErrDeadlineExceeded)
	}
}

func (s *Stream) sendHead(endsStream bool) {
	if s.head != nil && s.err == nil {
		s.conn.queueHeaders(s.id, s.head, endsStream)
	}
	s.head, s.answered = nil, true
}

// send queues the header and p. It lets go of the lock while it waits for room.
func (s *Stream) send(p []byte, endsStream bool) error {
	c := s.conn
	s.sendHead(false)
	for len(p) > 0 {
		if err := s.awaitRoom(); err != nil {
			return err
		}
		size := int(min(int64(len(p)), maxFrameSize, s.sendWindow(), c.sendWindow))
		var flags http2.Flags
		if size == len(p) && endsStream {
			flags = http2.FlagDataEndStream
		}
		c.queue(http2.FrameData, flags, s.id, p[:size])
		s.sendCredit -= int64(size)
		c.sendWindow -= int64(size)
		c.sentAt = now()
		c.overhead.earn(size)
		p = p[size:]
	}
	return s.err
}

// awaitRoom returns nil when a frame of the body may be queued.
func (s *Stream) awaitRoom() error {
	c := s.conn
	var place *list.Element
	defer func() { c.leaveSenders(place) }()
	for s.enforceWriteDeadline(); s.err == nil; s.enforceWriteDeadline() {
		switch {
		case s.sendWindow() <= 0:
			c.leaveSenders(place)
			place = nil
			if s.owner != nil {
				s.owner.Stalled()
			}
		case c.hasRoom() && (c.senders == nil || c.senders.Front() == place):
			return nil
		case place == nil:
			if c.senders == nil {
				c.senders = list.New()
			}
			place = c.senders.PushBack(s)
		}
		deadline := s.writeDeadline
		if s.owner != nil && place != nil && deadline != 0 {
			// A turn on a connection that is moving is worth waiting for.
			deadline = max(deadline, c.sentAt.add(closeDelay))
		}
		if deadline.passed() {
			s.reset(http2.ErrCodeInternal, os.ErrDeadlineExceeded)
			break
		}
		c.flushSoon()
		c.await(&s.changed, deadline)
	}
	return s.err
}

func (c *conn) leaveSenders(place *list.Element) {
	if place == nil {
		return
	}
	if c.senders.Remove(place); c.senders.Len() == 0 {
		c.senders = nil
	}
	c.callNextSender()
}

// end queues the last of a response, and closes the stream. Both parts may be empty.
func (s *Stream) end(data, trailer []byte) {
	c := s.conn
	s.enforceWriteDeadline()
	switch {
	case s.err != nil:
	case len(trailer) > 0:
		if s.send(data, false) == nil {
			c.queueHeaders(s.id, trailer, true)
		}
	case len(data) > 0:
		_ = s.send(data, true) // If it fails, the stream has closed.
	case s.head != nil:
		s.sendHead(true)
	default:
		c.queue(http2.FrameData, http2.FlagDataEndStream, s.id, nil)
	}
	if s.err == nil && !s.peerEnded {
		c.queueReset(s.id, http2.ErrCodeNo)
	}
	s.close(errStreamEnded)
}

// reset closes the stream, and tells the peer.
func (s *Stream) reset(code http2.ErrCode, err error) {
	if s.err == nil {
		s.conn.queueReset(s.id, code)
		s.conn.flushSoon()
		s.close(err)
	}
}

// close makes reads and writes fail with err.
func (s *Stream) close(err error) {
	if s.err != nil {
		return
	}
	s.err, s.head = err, nil
	delete(s.conn.streams, s.id)
	s.stopReading(err)
	s.cancel(nil)
	if s.summon() {
		endings.add(s.runOwner)
	}
}

// retire is called once, when nobody works on the stream any longer.
func (s *Stream) retire() {
	c := s.conn
	if c.active--; c.active == 0 && c.phase != closed {
		c.report(http.StateIdle)
		c.becameIdle()
	}
}
