package site

import (
	"math"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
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
