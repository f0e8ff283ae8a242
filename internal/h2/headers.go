package h2

import (
	"cmp"
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// A headerBlock is a HEADERS frame and the CONTINUATION frames after it.
type headerBlock struct {
	id                        uint32
	endsStream, selfDependent bool
	fragments                 []byte
}

// maxHeaderList is net/http's limit for HTTP/2, which allows for the 32 bytes that the
// protocol adds to the size of each of ten fields.
func (c *conn) maxHeaderList() int {
	return cmp.Or(max(c.home.http.MaxHeaderBytes, 0), http.DefaultMaxHeaderBytes) + 10*32
}

func (c *conn) onFragment(r *reader, block headerBlock, fragment []byte, last bool) error {
	// A list that is merely too long gets an answer, for which it has to be decoded.
	if len(block.fragments)+len(fragment) > 2*c.maxHeaderList()+maxFrameSize {
		return errLongBlock
	}
	if !last || block.fragments != nil {
		block.fragments = append(block.fragments, fragment...)
		fragment = block.fragments
	}
	if !last {
		c.input.block = new(block)
		return nil
	}
	c.input.block = nil

	fields := &r.fields
	defer fields.clear()
	if fields.decode(c.input.decoder, fragment, c.maxHeaderList()) != nil {
		return malformed(http2.ErrCodeCompression, "a header block cannot be decoded")
	}
	// Only the reader changes lastOpened.
	if !c.unopened(block.id) {
		return c.step(func() error { return c.onTrailers(r, block, fields) })
	}
	if block.id%2 == 0 {
		return malformed(http2.ErrCodeProtocol, "a client's stream IDs must be odd")
	}
	x := c.newExchange(block, fields)
	return c.step(func() error {
		for c.queued >= maxQueued && c.phase < failed {
			c.await(&c.relieved, 0)
		}
		return c.open(r, block.id, x)
	})
}

// open needs the lock. x is nil if the request is malformed.
func (c *conn) open(r *reader, id uint32, x *exchange) error {
	c.lastOpened = id
	switch {
	case x == nil:
		return c.refuse(id, http2.ErrCodeProtocol)
	case c.phase != serving || len(c.streams) >= int(c.flow.streams) || c.active >= c.flow.maxActive():
		return c.refuse(id, http2.ErrCodeRefusedStream)
	}
	c.lastServed, c.streams[id], c.idleAt = id, x.stream, 0
	if c.active++; c.active == 1 {
		c.report(http.StateActive)
	}
	if x.queued {
		c.queued++
		openings.add(x.serve)
	} else {
		r.starts = append(r.starts, x.serve)
	}
	// A reload has changed the limits, which the peer learns on its next connection.
	if c.flow != c.home.flow {
		c.goAway()
	}
	return nil
}

// onTrailers needs the lock.
func (c *conn) onTrailers(r *reader, block headerBlock, fields *fieldList) error {
	s := c.streams[block.id]
	switch {
	case s == nil && len(fields.pseudo) == 0 && block.endsStream:
		// They were on their way when the stream was reset.
		return c.overhead.spend(1)
	case s == nil && block.id == c.lastOpened:
		return malformed(http2.ErrCodeStreamClosed, "HEADERS is for a stream that has ended")
	case s == nil:
		return malformed(http2.ErrCodeProtocol, "stream IDs must rise")
	case s.peerEnded:
		return c.refuse(s.id, http2.ErrCodeStreamClosed)
	case !block.endsStream || !fields.areTrailers() || !s.expect(0, true):
		return c.refuse(s.id, http2.ErrCodeProtocol)
	}
	if s.owner == nil {
		s.trailer = fields.header()
	}
	s.peerEnded = true
	s.arrived(r)
	return nil
}

// A fieldList is a decoded header block.
type fieldList struct {
	pseudo, regular []hpack.HeaderField
	// room is what is left of the limit. Past that, fields are dropped.
	room int
	// invalid is whether the protocol forbids one of the fields, or their order.
	invalid bool
}

// methodGet is a header block of one field from the static table.
var methodGet = []byte{0x82}

func (l *fieldList) decode(decoder *hpack.Decoder, block []byte, limit int) error {
	l.room, l.invalid = limit, false
	decoder.SetEmitFunc(l.add)
	if _, err := decoder.Write(block); err != nil {
		return err
	}
	if err := decoder.Close(); err != nil {
		return err
	}
	// A decoder keeps hold of its function and of its last input, which are the reader's.
	decoder.SetEmitFunc(func(hpack.HeaderField) {})
	_, _ = decoder.Write(methodGet)
	return decoder.Close()
}

func (l *fieldList) add(f hpack.HeaderField) {
	// Each name that a request announces in Trailer becomes a field of its own.
	if l.room >= 0 && f.Name == "trailer" {
		l.room -= 32 * strings.Count(f.Value, ",")
	}
	if l.room -= int(f.Size()); l.room < 0 {
		l.room = -1
		return
	}
	switch {
	case !httpguts.ValidHeaderFieldValue(f.Value):
		l.invalid = true
	case f.IsPseudo():
		l.invalid = l.invalid || len(l.regular) > 0
		l.pseudo = append(l.pseudo, f)
	default:
		l.invalid = l.invalid || !httpguts.ValidHeaderFieldName(f.Name) || f.Name != strings.ToLower(f.Name) || isHopByHop(f.Name, f.Value)
		l.regular = append(l.regular, f)
	}
}

// isHopByHop reports whether a field is one of HTTP/1's about its connection. A proxy that
// passed it on could change where the next hop sees a request end.
func isHopByHop(name, value string) bool {
	switch name {
	case "connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		return true
	}
	return name == "te" && value != "trailers" && value != ""
}

func (l *fieldList) tooLong() bool { return l.room < 0 }

func (l *fieldList) areTrailers() bool {
	for _, f := range l.regular {
		if !httpguts.ValidTrailerHeader(f.Name) {
			return false
		}
	}
	return !l.invalid && !l.tooLong() && len(l.pseudo) == 0
}

func (l *fieldList) header() http.Header {
	header := make(http.Header, len(l.regular))
	values := make([]string, len(l.regular))
	for i, f := range l.regular {
		name := http.CanonicalHeaderKey(f.Name)
		if earlier := header[name]; earlier != nil {
			header[name] = append(earlier, f.Value)
		} else {
			values[i] = f.Value
			header[name] = values[i : i+1 : i+1]
		}
	}
	return header
}

func (l *fieldList) clear() {
	clear(l.pseudo)
	clear(l.regular)
	l.pseudo, l.regular = l.pseudo[:0], l.regular[:0]
}
