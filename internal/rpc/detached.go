package rpc

import (
	"context"
	"errors"
	"net/http"
	"time"
	"unique"

	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/h2"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// errNothingYet is what a detached call reads in place of waiting.
var errNothingYet = errors.New("no more of the request has come")

// A Detachment lets a call go on after its HTTP handler has returned.
type Detachment struct {
	Stream *h2.Stream
	// Values has what the call's context is to keep of the request's. It must never end.
	Values context.Context
	// Until ends the call, with its cause.
	Until context.Context
	// Ended, unless nil, is told the call's status.
	Ended func(*status.Status)
}

// ServeDetached is Serve for a handler that either fails or calls Consume. It returns at once,
// and the call keeps nothing of r.
func ServeDetached(w http.ResponseWriter, r *http.Request, limit int, d Detachment, h Handler) {
	s := &Stream{method: unique.Make(r.URL.Path), connection: d.Stream.Connection()}
	link := &detached{Stream: d.Stream, call: s}
	s.in, s.out = frameReader{src: link, limit: limit}, link
	s.ctx, s.cancel = context.WithCancelCause(d.Values)
	timeout, err := s.readHeaders(r.Header)
	if timeout > 0 {
		s.expireAfter(timeout)
	}
	until := d.Until
	link.until = wake.OnDone(until, func() { s.Abort(context.Cause(until)) })
	if d.Ended != nil {
		s.Defer(d.Ended)
	}

	st, detaches := status.Convert(contain.ErrPanic), false
	defer func() {
		if !detaches {
			link.conclude(st)
		}
	}()
	if err == nil {
		err = h(s)
	}
	response := httpSink{w: w, stream: s}
	if s.consumer == nil {
		st = s.Status(err)
		response.finish(st)
		return
	}
	detaches, s.md = true, nil
	d.Stream.Detach(link, s.cancel)
	response.start()
	w.WriteHeader(http.StatusOK)
}

// expireAfter gives a detached call a deadline, for which nobody may be waiting.
func (s *Stream) expireAfter(timeout time.Duration) {
	var cancel context.CancelFunc
	s.ctx, cancel = context.WithTimeout(s.ctx, timeout)
	contain.OnDone(s.ctx, func() {
		s.Abort(context.DeadlineExceeded)
		cancel()
	})
}

// A detached is a call's way to its HTTP/2 stream, and that stream's owner.
type detached struct {
	*h2.Stream
	call  *Stream
	until *wake.Place
}

func (d *detached) Read(p []byte) (int, error) {
	n, err := d.ReadAvailable(p)
	if n == 0 && err == nil {
		return 0, errNothingYet
	}
	return n, err
}

func (d *detached) Stalled() { d.call.stall() }

func (d *detached) Run() {
	s := d.call
	s.feed()
	if s.ctx.Err() == nil {
		s.in.shed()
		return
	}

	st := status.Convert(contain.ErrPanic)
	defer func() {
		d.conclude(st)
		trailer := http.Header{}
		addStatus(trailer, "", s.Trailer, st)
		d.Finish(trailer)
	}()
	d.LimitWaits(writeGrace)
	st = s.closeConsumer()
}

func (d *detached) conclude(st *status.Status) {
	d.until.Leave()
	d.call.cancel(nil)
	d.call.conclude(st)
}
