package h2

import (
	"errors"
	"io"

	"golang.org/x/net/http2"
)

var (
	errIdleStream = malformed(http2.ErrCodeProtocol, "a frame is for a stream that has not been opened")
	errWindow     = malformed(http2.ErrCodeFlowControl, "a window has grown past 2^31-1")
)

// handleFrame handles the frame that r holds. An error ends the connection.
func (c *conn) handleFrame(r *reader) error {
	header, err := r.framer.ReadFrameHeader()
	if err != nil {
		return err
	}
	if err := c.checkOrder(header); err != nil {
		return err
	}
	frame, err := r.framer.ReadFrameForHeader(header)
	if err != nil {
		return c.onUnparsed(header, err)
	}
	switch f := frame.(type) {
	case *http2.HeadersFrame:
		c.followHome()
		block := headerBlock{id: f.StreamID, endsStream: f.StreamEnded(), selfDependent: f.Priority.StreamDep == f.StreamID}
		return c.onFragment(r, block, f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.ContinuationFrame:
		if err := c.step(func() error { return c.overhead.spend(1) }); err != nil {
			return err
		}
		return c.onFragment(r, *c.input.block, f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.DataFrame:
		return c.step(func() error { return c.onData(r, f) })
	default:
		return c.step(func() error { return c.onControl(frame) })
	}
}

// step runs f under the lock, unless the connection has ended.
func (c *conn) step(f func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.phase >= failed {
		return errConnClosed
	}
	if c.input.block == nil {
		c.frameBy = 0
	}
	return f()
}

func (c *conn) checkOrder(h http2.FrameHeader) error {
	in, continues := &c.input, h.Type == http2.FrameContinuation
	switch {
	case !in.sawSettings && (h.Type != http2.FrameSettings || h.Flags.Has(http2.FlagSettingsAck)):
		return malformed(http2.ErrCodeProtocol, "the first frame is not SETTINGS")
	case in.block == nil && continues:
		return malformed(http2.ErrCodeProtocol, "CONTINUATION follows no header block")
	case in.block != nil && (!continues || h.StreamID != in.block.id):
		return malformed(http2.ErrCodeProtocol, "a header block was interrupted")
	}
	in.sawSettings = true
	return nil
}

func (c *conn) onUnparsed(h http2.FrameHeader, err error) error {
	text := "a " + h.Type.String() + " frame is malformed"
	if code, ok := errors.AsType[http2.ConnectionError](err); ok {
		return malformed(http2.ErrCode(code), text)
	}
	ofStream, ok := errors.AsType[http2.StreamError](err)
	if !ok {
		return malformed(http2.ErrCodeFrameSize, text)
	}
	// A header block that is skipped would leave the decoder's table wrong.
	if h.Type == http2.FrameHeaders {
		return malformed(ofStream.Code, text)
	}
	return c.step(func() error { return c.refuse(h.StreamID, ofStream.Code) })
}

// The methods from here on need the lock.

// unopened reports whether the peer has yet to use a stream ID. Even IDs are the server's.
func (c *conn) unopened(id uint32) bool { return id > c.lastOpened || id%2 == 0 }

// refuse resets a stream for something that the peer has done.
func (c *conn) refuse(id uint32, code http2.ErrCode) error {
	if c.unopened(id) {
		return errIdleStream
	}
	if s := c.streams[id]; s != nil {
		s.close(http2.StreamError{StreamID: id, Code: code})
	}
	c.queueReset(id, code)
	return c.overhead.spend(1)
}

func (c *conn) onData(r *reader, f *http2.DataFrame) error {
	id, data, size := f.StreamID, f.Data(), int(f.Length)
	s := c.streams[id]
	switch {
	case c.unopened(id):
		return errIdleStream
	case c.unread+c.unreturned+size > int(c.flow.connWindow):
		return malformed(http2.ErrCodeFlowControl, "DATA is past the connection's window")
	case s == nil:
		c.giveBack(size)
		if id != c.lastReset {
			c.queueNumber(http2.FrameRSTStream, id, uint32(http2.ErrCodeStreamClosed))
			c.lastReset = id
		}
		return c.overhead.discard(len(data))
	case len(data) == 0 && !f.StreamEnded():
		if err := c.overhead.spend(1); err != nil {
			return err
		}
	}

	code := http2.ErrCodeNo
	switch {
	case s.peerEnded:
		code = http2.ErrCodeStreamClosed
	case s.in.len()+int(s.unreturned)+size > int(c.flow.streamWindow):
		code = http2.ErrCodeFlowControl
	case !s.expect(len(data), f.StreamEnded()):
		code = http2.ErrCodeProtocol
	}
	if code != http2.ErrCodeNo {
		c.giveBack(size)
		return c.refuse(id, code)
	}

	s.peerEnded = f.StreamEnded()
	if s.inErr != nil {
		c.giveBack(size)
		return nil
	}
	if s.in.len() == 0 {
		s.unreadSince = c.input.lastAt
	}
	s.in.add(data)
	c.addUnread(len(data))
	s.giveBack(size - len(data))
	s.arrived(r)
	return nil
}

// expect reports whether so many more bytes agree with the request's Content-Length.
func (s *Stream) expect(size int, last bool) bool {
	if s.expected < 0 {
		return true
	}
	if int64(size) > s.expected {
		return false
	}
	s.expected -= int64(size)
	return !last || s.expected == 0
}

// arrived tells whoever reads the request that there is more of it, or no more.
func (s *Stream) arrived(r *reader) {
	if s.peerEnded && s.inErr == nil {
		s.inErr = io.EOF
	}
	s.changed.Broadcast()
	if s.summon() {
		r.starts = append(r.starts, s.runOwner)
	}
}

func (c *conn) onControl(frame http2.Frame) error {
	if f, ok := frame.(*http2.RSTStreamFrame); ok {
		return c.onReset(f)
	}
	if err := c.overhead.spend(1); err != nil {
		return err
	}
	switch f := frame.(type) {
	case *http2.SettingsFrame:
		return c.onSettings(f)
	case *http2.WindowUpdateFrame:
		return c.onWindowUpdate(f)
	case *http2.PingFrame:
		if !f.IsAck() {
			c.queue(http2.FramePing, http2.FlagPingAck, 0, f.Data[:])
			c.flushBy = earlier(c.flushBy, after(linger))
		}
	case *http2.PriorityFrame:
		if f.StreamDep == f.StreamID {
			return c.refuse(f.StreamID, http2.ErrCodeProtocol)
		}
	case *http2.GoAwayFrame:
		c.goAway()
	case *http2.PushPromiseFrame:
		return malformed(http2.ErrCodeProtocol, "a client may not push")
	}
	return nil
}

func (c *conn) onReset(f *http2.RSTStreamFrame) error {
	if c.unopened(f.StreamID) {
		return errIdleStream
	}
	if s := c.streams[f.StreamID]; s != nil {
		s.close(http2.StreamError{StreamID: s.id, Code: f.ErrCode})
		// Go's client sends a PING with a reset.
		c.overhead.earn(0)
		return nil
	}
	return c.overhead.spend(1)
}

func (c *conn) onSettings(f *http2.SettingsFrame) error {
	if f.IsAck() {
		return nil
	}
	if f.NumSettings() > maxSettings {
		return errFlood
	}
	window := c.peerWindow
	for i := range f.NumSettings() {
		setting := f.Setting(i)
		if code, invalid := errors.AsType[http2.ConnectionError](setting.Valid()); invalid {
			return malformed(http2.ErrCode(code), "the value of "+setting.ID.String()+" is not allowed")
		}
		// No other setting can ask for less than the server uses.
		if setting.ID == http2.SettingInitialWindowSize {
			window = int64(setting.Val)
		}
	}
	c.queue(http2.FrameSettings, http2.FlagSettingsAck, 0, nil)
	c.flushBy = longAgo
	if window == c.peerWindow {
		return nil
	}
	c.peerWindow = window
	for _, s := range c.streams {
		if s.sendWindow() > maxWindow {
			return errWindow
		}
		s.changed.Broadcast()
	}
	// Visiting a stream is far less work than a frame.
	return c.overhead.spend(len(c.streams) / 64)
}

func (c *conn) onWindowUpdate(f *http2.WindowUpdateFrame) error {
	if f.StreamID == 0 {
		if c.sendWindow += int64(f.Increment); c.sendWindow > maxWindow {
			return errWindow
		}
		c.callNextSender()
		return nil
	}
	if c.unopened(f.StreamID) {
		return errIdleStream
	}
	if s := c.streams[f.StreamID]; s != nil {
		if s.sendCredit += int64(f.Increment); s.sendWindow() > maxWindow {
			return c.refuse(s.id, http2.ErrCodeFlowControl)
		}
		s.changed.Broadcast()
	}
	return nil
}
