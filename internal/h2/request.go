package h2

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"runtime/debug"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// An exchange is a request and its response, for as long as they are in the handler. A
// detached stream keeps none of it.
type exchange struct {
	stream   *Stream
	home     *Listener
	handler  http.Handler
	request  *http.Request
	cancel   context.CancelCauseFunc
	body     body
	response response
	// queued is whether it goes through openings.
	queued bool
}

// pseudoHeaders are the request line.
type pseudoHeaders struct{ method, scheme, authority, path string }

// newExchange returns nil if the request is malformed.
func (c *conn) newExchange(block headerBlock, fields *fieldList) *exchange {
	x := &exchange{home: c.home, handler: c.home.http.Handler}
	req := http.Request{Proto: "HTTP/2.0", ProtoMajor: 2, RemoteAddr: c.remote, TLS: c.tlsState(), Body: &x.body, ContentLength: -1}
	switch {
	case fields.invalid || block.selfDependent:
		return nil
	case fields.tooLong():
		x.handler = answer(http.StatusRequestHeaderFieldsTooLarge)
	default:
		req.Header = fields.header()
		if !readRequestLine(&req, fields.pseudo) || !readLength(&req, block.endsStream) {
			return nil
		}
		x.body.expects100 = normalize(&req) && !block.endsStream
		if req.RequestURI == "*" && !c.home.http.DisableGeneralOptionsHandler {
			x.handler = answer(http.StatusOK)
		}
	}

	s := &Stream{
		conn: c, id: block.id, expected: req.ContentLength, running: true,
		readDeadline: after(c.home.http.ReadTimeout), writeDeadline: after(c.home.http.WriteTimeout),
	}
	if block.endsStream {
		s.peerEnded, s.inErr = true, io.EOF
	}
	ctx, cancel := context.WithCancelCause(context.WithValue(c.ctx, streamKey{}, s))
	s.cancel, x.cancel = cancel, cancel
	x.stream, x.request = s, req.WithContext(ctx)
	x.body.stream, x.body.trailer = s, req.Trailer
	x.response = response{stream: s, isHead: req.Method == http.MethodHead, header: http.Header{}}
	x.queued = !fields.tooLong() && c.home.config.Detaches(x.request)
	return x
}

// An answer is a handler that gives its status, and nothing else.
type answer int

func (a answer) ServeHTTP(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(int(a)) }

func readPseudoHeaders(fields []hpack.HeaderField) (p pseudoHeaders, ok bool) {
	for i, f := range fields {
		for _, earlier := range fields[:i] {
			if earlier.Name == f.Name {
				return p, false
			}
		}
		switch f.Name {
		case ":method":
			p.method = f.Value
		case ":scheme":
			p.scheme = f.Value
		case ":authority":
			p.authority = f.Value
		case ":path":
			p.path = f.Value
		default:
			return p, false
		}
	}
	return p, true
}

// readRequestLine leaves the host for the handler to judge, as gRPC clients send odd ones.
func readRequestLine(req *http.Request, fields []hpack.HeaderField) bool {
	p, ok := readPseudoHeaders(fields)
	// A method is a token, as a field's name is.
	if !ok || !httpguts.ValidHeaderFieldName(p.method) {
		return false
	}
	req.Method, req.Host = p.method, p.authority
	if req.Host == "" {
		req.Host = req.Header.Get("Host")
	}
	delete(req.Header, "Host")
	if p.method == http.MethodConnect {
		req.URL, req.RequestURI = &url.URL{Host: p.authority}, p.authority
		return p.scheme == "" && p.path == "" && p.authority != "" && httpguts.ValidHostHeader(p.authority)
	}
	isPath := strings.HasPrefix(p.path, "/") && !strings.Contains(p.path, " ") || p.path == "*" && p.method == http.MethodOptions
	if !isPath || p.scheme != "http" && p.scheme != "https" {
		return false
	}
	var err error
	req.URL, err = url.ParseRequestURI(p.path)
	req.RequestURI = p.path
	return err == nil
}

func readLength(req *http.Request, bodiless bool) bool {
	if values := req.Header["Content-Length"]; values != nil {
		length, err := strconv.ParseUint(values[0], 10, 63)
		for _, v := range values {
			if err != nil || v != values[0] {
				return false
			}
		}
		req.ContentLength, req.Header["Content-Length"] = int64(length), values[:1]
	}
	if !bodiless {
		return true
	}
	declared := req.ContentLength
	req.ContentLength = 0
	return declared <= 0
}

// normalize does to the header what handlers expect of net/http. It reports whether the
// client waits for a 100 before it sends the body.
func normalize(req *http.Request) (expects100 bool) {
	header := req.Header
	if cookies := header["Cookie"]; len(cookies) > 1 {
		header["Cookie"] = []string{strings.Join(cookies, "; ")}
	}
	for _, name := range listedNames(header["Trailer"]) {
		if req.Trailer == nil {
			req.Trailer = http.Header{}
		}
		req.Trailer[name] = nil
	}
	delete(header, "Trailer")
	if expects100 = httpguts.HeaderValuesContainsToken(header["Expect"], "100-continue"); expects100 {
		delete(header, "Expect")
	}
	return expects100
}

// listedNames returns the fields that a Trailer field announces, if they may be trailers.
func listedNames(lists []string) (names []string) {
	for _, list := range lists {
		for name := range strings.SplitSeq(list, ",") {
			if name = http.CanonicalHeaderKey(strings.TrimSpace(name)); name != "" && httpguts.ValidTrailerHeader(name) {
				names = append(names, name)
			}
		}
	}
	return names
}

// serve runs the handler, and then ends the stream or hands it to its owner.
func (x *exchange) serve() {
	s, c := x.stream, x.stream.conn
	defer contain.Handle(c.fail)
	c.locked(func() {
		c.handlers++
		if x.queued {
			c.queued--
			c.relieved.Broadcast()
		}
	})
	if timeout := x.home.http.WriteTimeout; timeout > 0 {
		defer contain.After(timeout, func() { c.locked(s.enforceWriteDeadline) }).Stop()
	}
	returned := false
	// A handler may also leave by runtime.Goexit.
	defer func() {
		if p := recover(); p != nil && p != http.ErrAbortHandler { //nolint:errorlint // It is compared as net/http does.
			x.home.logf("http: panic serving %s: %v\n%s", c.remote, p, debug.Stack())
		}
		owned := x.conclude(returned)
		x.cancel(nil)
		if owned {
			s.runOwner()
		}
	}()
	// One that was reset before its turn came costs no handler.
	if x.request.Context().Err() == nil {
		x.home.config.Prepare(x.request)
		x.handler.ServeHTTP(&x.response, x.request)
		returned = true
	}
}

// conclude reports whether the stream has an owner, which must be run even if it has closed.
func (x *exchange) conclude(returned bool) (owned bool) {
	s, c := x.stream, x.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	defer x.response.release()
	c.handlers--
	owned = s.owner != nil
	switch {
	case !returned:
		s.reset(http2.ErrCodeInternal, errHandlerFailed)
	case owned && x.response.isBare():
		x.response.commit(nil, false)
		s.readDeadline, s.writeDeadline = 0, 0
		return true
	default:
		x.response.finish()
	}
	if !owned {
		s.retire()
	}
	c.flushReply()
	return owned
}

var errHandlerFailed = errors.New("the handler did not finish")

// A body is a request's.
type body struct {
	stream *Stream
	// trailer is the request's, and holds the names that it has announced.
	trailer http.Header
	// expects100 is guarded by the connection's lock.
	expects100 bool
}

func (b *body) Read(p []byte) (int, error) {
	s, c := b.stream, b.stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if b.expects100 && s.err == nil && !s.answered {
		c.queueHeaders(s.id, appendStatus(nil, http.StatusContinue), false)
		c.flushSoon()
	}
	b.expects100 = false
	for {
		s.enforceReadDeadline()
		n, err := s.take(p)
		if errors.Is(err, io.EOF) {
			b.fillTrailer()
		}
		if n > 0 || err != nil || len(p) == 0 {
			return n, err
		}
		c.await(&s.changed, s.readDeadline)
	}
}

// fillTrailer needs the lock.
func (b *body) fillTrailer() {
	for name, values := range b.stream.trailer {
		if _, announced := b.trailer[name]; announced {
			b.trailer[name] = values
		}
	}
	b.stream.trailer = nil
}

// Close releases a Read that is waiting. It does nothing to a stream that has an owner.
func (b *body) Close() error {
	b.stream.conn.locked(func() {
		if b.stream.owner == nil {
			b.stream.stopReading(http.ErrBodyReadAfterClose)
		}
	})
	return nil
}
