package h2

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http2"
)

// heldBody is how much of a body is held back, as in net/http. A response that ends within
// it gets a Content-Length, and leaves in one write.
const heldBody = 4 << 10

var heldBodies = sync.Pool{New: func() any { return new([heldBody]byte) }}

var errHandlerReturned = errors.New("the handler has returned")

// A response is the http.ResponseWriter of an exchange. Apart from its deadlines, it is for
// one goroutine at a time.
type response struct {
	stream *Stream
	isHead bool
	header http.Header

	// status is zero until WriteHeader, which sets the rest of this block.
	status int
	// block is the encoded header, to which commit adds the fields that it lacks.
	block                             []byte
	lacksType, lacksLength, lacksDate bool
	// length is the declared one, or -1.
	length   int64
	trailers []string

	written int64
	// held is nil, or the start of an array from heldBodies.
	held []byte
	// committed is whether the stream has the header.
	committed, released bool
}

func (w *response) Header() http.Header { return w.header }

func (w *response) WriteHeader(status int) {
	if status < 100 || status > 999 {
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	}
	switch s, c := w.stream, w.stream.conn; {
	case w.status != 0:
	case status < http.StatusOK:
		block := appendHeader(appendStatus(nil, status), w.header)
		c.locked(func() {
			if s.err == nil {
				c.queueHeaders(s.id, block, false)
				c.flush()
			}
		})
	default:
		if w.header.Get("Connection") == "close" {
			c.drain()
		}
		w.encodeHeader(status)
	}
}

// encodeHeader fixes the header. What is changed in it later can only be a trailer.
func (w *response) encodeHeader(status int) {
	has := func(name string) bool {
		_, ok := w.header[name]
		return ok
	}
	w.status, w.length = status, -1
	if declared := w.header["Content-Length"]; len(declared) > 0 {
		if length, err := strconv.ParseUint(declared[0], 10, 63); err == nil {
			w.length = int64(length)
		}
	}
	w.lacksType = !has("Content-Type") && w.header.Get("Content-Encoding") == "" && w.allowsBody()
	w.lacksLength, w.lacksDate = !has("Content-Length") && w.allowsBody(), !has("Date")
	w.trailers = listedNames(w.header["Trailer"])
	w.block = appendHeader(appendStatus(make([]byte, 0, 64), status), w.header)
}

func (w *response) allowsBody() bool {
	return w.status != http.StatusNoContent && w.status != http.StatusNotModified
}

func (w *response) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	w.written += int64(len(p))
	switch {
	case w.released:
		return 0, errHandlerReturned
	case !w.allowsBody():
		return 0, http.ErrBodyNotAllowed
	case w.length >= 0 && w.written > w.length:
		return 0, http.ErrContentLength
	case len(w.held)+len(p) <= heldBody:
		w.hold(p)
		return len(p), nil
	}

	// The type is sniffed from the start of the body, so that is sent in one piece.
	first := 0
	if len(w.held) > 0 {
		first = heldBody - len(w.held)
		w.hold(p[:first])
	}
	c := w.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := w.sendHeld(); err != nil {
		return 0, err
	}
	if err := w.send(p[first:]); err != nil {
		return 0, err
	}
	c.flushSoon()
	return len(p), nil
}

func (w *response) hold(p []byte) {
	if w.held == nil {
		w.held = heldBodies.Get().(*[heldBody]byte)[:0]
	}
	w.held = append(w.held, p...)
}

// dropHeld gives the array back, so that a handler that streams does not wait with one.
func (w *response) dropHeld() {
	if w.held != nil {
		heldBodies.Put((*[heldBody]byte)(w.held[:heldBody]))
		w.held = nil
	}
}

// Flush is for http.Flusher.
func (w *response) Flush() { _ = w.FlushError() }

// FlushError is for http.ResponseController, as are the next three.
func (w *response) FlushError() error {
	w.WriteHeader(http.StatusOK)
	s, c := w.stream, w.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if w.released {
		return errHandlerReturned
	}
	if err := w.sendHeld(); err != nil {
		return err
	}
	if err := w.send(nil); err != nil {
		return err
	}
	if w.written > maxOutput {
		// A handler that holds a large reply must not wait in the socket, where no deadline frees it.
		c.flushSoon()
	} else {
		c.flushReply()
	}
	if w.isHead {
		return nil
	}
	return s.err
}

func (w *response) EnableFullDuplex() error { return nil }

func (w *response) SetReadDeadline(t time.Time) error {
	w.setDeadline(&w.stream.readDeadline, t)
	return nil
}

func (w *response) SetWriteDeadline(t time.Time) error {
	w.setDeadline(&w.stream.writeDeadline, t)
	return nil
}

func (w *response) setDeadline(which *instant, t time.Time) {
	w.stream.conn.locked(func() {
		if !w.released {
			w.stream.setDeadline(which, t)
		}
	})
}

// The methods from here on need the connection's lock.

func (w *response) sendHeld() error {
	defer w.dropHeld()
	if len(w.held) == 0 {
		return nil
	}
	return w.send(w.held)
}

// send sends the header if that has not been done, and then p.
func (w *response) send(p []byte) error {
	s := w.stream
	w.commit(p, false)
	if !w.isHead {
		return s.send(p, false)
	}
	if s.head != nil {
		s.end(nil, nil)
	}
	return nil
}

// commit gives the stream its header. start is the start of the body, or all of it.
func (w *response) commit(start []byte, whole bool) {
	if w.committed {
		return
	}
	w.committed = true
	if w.lacksType && len(start) > 0 {
		w.block = appendField(w.block, "content-type", http.DetectContentType(start))
	}
	if w.lacksLength && whole && (len(start) > 0 || !w.isHead) {
		w.length = int64(len(start))
	}
	if w.length >= 0 {
		w.block = appendField(w.block, "content-length", strconv.FormatInt(w.length, 10))
	}
	if w.lacksDate {
		w.block = appendField(w.block, "date", time.Now().UTC().Format(http.TimeFormat))
	}
	w.stream.head, w.block = w.block, nil
}

// isBare reports whether the response is a 200 of which nothing else has been decided.
func (w *response) isBare() bool {
	return w.status == http.StatusOK && w.written == 0 && w.length < 0
}

// finish ends the response of a handler that has returned.
func (w *response) finish() {
	if w.status == 0 {
		w.stream.conn.unlocked(func() { w.WriteHeader(http.StatusOK) })
	}
	w.commit(w.held, true)
	switch s := w.stream; {
	case w.isHead:
		s.end(nil, nil)
	case w.allowsBody() && w.written < w.length:
		// What was written goes first, as the client may have a use for it.
		_ = s.send(w.held, false)
		s.reset(http2.ErrCodeInternal, errHandlerFailed)
	default:
		s.end(w.held, w.encodeTrailer())
	}
}

func (w *response) encodeTrailer() (block []byte) {
	for key, values := range w.header {
		if name, ok := strings.CutPrefix(key, http.TrailerPrefix); ok || slices.Contains(w.trailers, key) {
			block = appendTrailer(block, name, values)
		}
	}
	return block
}

func (w *response) release() {
	w.dropHeld()
	w.released = true
}
