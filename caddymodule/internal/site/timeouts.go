package site

import (
	"cmp"
	"io"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

const forever = 100 * 365 * 24 * time.Hour

// LiftTimeouts exempts a stream from Caddy's idle timeouts: a watcher may say
// nothing for days, and one that reads slowly is handled by catching up. r must
// be the handler's own copy.
func LiftTimeouts(w http.ResponseWriter, r *http.Request) http.ResponseWriter {
	LiftReadTimeout(r)
	if _, writer := caddyhttp.IdleTimeoutsFromContext(r.Context()); writer != nil {
		writer.Override(forever, 0, math.MaxInt32)
	}
	// The wrappers move a deadline twice for each call, to no purpose now.
	if outermost, ok := r.Body.(*caddyhttp.IdleTimeoutReader); ok && r.ProtoMajor == 2 {
		r.Body = outermost.ReadCloser
	}
	if outermost, ok := w.(*caddyhttp.IdleTimeoutWriter); ok {
		return outermost.Unwrap()
	}
	return w
}

// LiftReadTimeout lets a client that is waiting for news say nothing.
func LiftReadTimeout(r *http.Request) {
	if reader, _ := caddyhttp.IdleTimeoutsFromContext(r.Context()); reader != nil {
		reader.Override(forever, 0)
	}
}

// A stallGuard keeps Caddy's idle timeouts for a unary HTTP/2 call with one timer.
// Caddy's own wrappers send the connection's goroutine two messages for each read
// and write, which is a sixth of the cost of a small call.
type stallGuard struct {
	http.ResponseWriter
	body        io.ReadCloser
	read, write time.Duration
	chunk       int
	timer       *time.Timer

	// mu keeps the timer from using the writer after the handler has returned.
	mu   sync.Mutex
	done bool
}

// GuardStalls takes over only where nothing else has wrapped the request, and no
// minimum rate is set. r must be the handler's own copy.
func GuardStalls(w http.ResponseWriter, r *http.Request) (_ http.ResponseWriter, done func()) {
	reader, _ := r.Body.(*caddyhttp.IdleTimeoutReader)
	writer, _ := w.(*caddyhttp.IdleTimeoutWriter)
	if r.ProtoMajor != 2 || reader == nil || writer == nil || reader.Deadline.MinRate != 0 || writer.Deadline.MinRate != 0 {
		return w, func() {}
	}
	g := &stallGuard{
		ResponseWriter: writer.Unwrap(), body: reader.ReadCloser,
		read: reader.Deadline.Timeout, write: writer.Deadline.Timeout, chunk: cmp.Or(writer.MaxChunk, caddyhttp.DefaultMaxWriteChunk),
	}
	g.timer = contain.After(forever, g.expire)
	r.Body = g
	return g, g.finish
}

// expire resets the stream, which releases a read as well as a write.
func (g *stallGuard) expire() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.done {
		_ = http.NewResponseController(g.ResponseWriter).SetWriteDeadline(time.Now())
	}
}

func (g *stallGuard) finish() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.done = true
	g.timer.Stop()
}

func (g *stallGuard) Read(p []byte) (int, error) {
	g.timer.Reset(g.read)
	defer g.timer.Stop()
	return g.body.Read(p)
}

func (g *stallGuard) Close() error { return g.body.Close() }

// Write flushes, as what net/http sent after the handler would not be guarded.
func (g *stallGuard) Write(p []byte) (written int, err error) {
	defer g.timer.Stop()
	for chunk := range slices.Chunk(p, g.chunk) {
		g.timer.Reset(g.write)
		n, err := g.ResponseWriter.Write(chunk)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, http.NewResponseController(g.ResponseWriter).Flush()
}

func (g *stallGuard) Unwrap() http.ResponseWriter { return g.ResponseWriter }
