package watchproxy

import (
	"context"
	"errors"
	"io"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// WatchOptions are a handler's settings for its watch streams.
type WatchOptions struct {
	Namespace keyspace.Namespace
	// ProgressInterval is between notifications to a quiet watch that wants them.
	ProgressInterval time.Duration
	Limits           Limits
}

// A watchCall is one call of the Watch service. The handler's goroutine reads
// its requests. A second one exists only while there is something to write.
type watchCall struct {
	*Proxy
	call   *rpc.Stream
	stream stream
	token  string
	// failed is set by the first write that fails, after which nothing may be sent: a
	// client would resume from it, and miss what was lost. It belongs to write.
	failed bool
}

// Watch serves one stream of etcd's Watch service.
func (p *Proxy) Watch(call *rpc.Stream, opts WatchOptions) error {
	c := &watchCall{Proxy: p, call: call, token: upstream.Token(call.Metadata())}
	s := &c.stream
	s.namespace, s.limits, s.progress.interval = opts.Namespace, opts.Limits, opts.ProgressInterval
	s.joins, s.connection = true, call.Connection()
	s.abort, s.wake = call.Abort, func() { contain.Go(c.write) }
	if err := p.hub.open(s); err != nil {
		return err
	}
	defer s.close()

	err := c.read()
	if errors.Is(err, io.EOF) {
		// A client that has nothing more to say still listens.
		<-call.Context().Done()
	}
	call.Abort(err)
	err = context.Cause(call.Context())
	if status.Code(err) == codes.Unavailable && !errors.Is(err, rpctypes.ErrGRPCNoLeader) {
		s.bookmark()
	}
	return err
}

func (c *watchCall) write() {
	for entries := c.stream.take(nil); entries != nil; entries = c.stream.take(entries) {
		if c.failed {
			continue
		}
		if err := c.send(*entries); err != nil {
			c.failed = true
			c.call.Abort(err)
		}
	}
}

func (c *watchCall) send(entries []entry) (err error) {
	defer contain.Handle(func(panicked error) { err = panicked })
	if err := writeResponses(c.call, c.up.Origin(), entries); err != nil {
		return err
	}
	return c.call.Flush()
}

func (c *watchCall) read() error {
	s := &c.stream
	for {
		// Replies to requests that came together go out together.
		if !c.call.Buffered() {
			s.flush()
		}
		msg, err := c.call.Recv()
		if err != nil {
			return err
		}
		req, err := decodeRequest(msg)
		if err != nil {
			return err
		}
		switch req.kind {
		case requestCreate:
			err = c.create(&req.create)
		case requestCancel:
			err = s.request(c.call.Context(), func() { s.cancel(req.id) })
		case requestProgress:
			err = s.request(c.call.Context(), s.requestProgress)
		}
		if err != nil {
			return err
		}
	}
}

// create makes etcd's checks, in etcd's order.
func (c *watchCall) create(req *create) error {
	ctx, s := c.call.Context(), &c.stream
	if len(req.key) == 0 {
		req.key = []byte(keyspace.Lowest)
	}
	req.key, req.end = s.namespace.Range(req.key, req.end)
	if req.start < 0 {
		return s.request(ctx, func() { s.refuse(rpctypes.ErrCompacted.Error(), reasonInvalid) })
	}
	if !c.auth.Unrestricted(c.token) || keyspace.Inverted(req.key, req.end) {
		s.flush()
		switch err := c.auth.Check(ctx, c.token, req.key, req.end); {
		case upstream.Denied(err):
			return s.request(ctx, func() { s.refuse(authz.Refusal(err).Error(), reasonDenied) })
		case err != nil:
			return err
		}
	}
	return s.request(ctx, func() { s.create(req) })
}

// request runs f under the hub's lock, once there is a store and the client has
// read enough of its replies. Until then its next requests stay unread.
func (s *stream) request(ctx context.Context, f func()) error {
	h := s.hub
	for {
		var next <-chan struct{}
		ok := h.locked(func() {
			switch {
			case h.store == nil:
				next = h.adopted.Next()
			case s.pending >= requestLimit:
				next = s.room.Next()
			default:
				f()
				return
			}
			s.kick()
		})
		if !ok {
			return contain.ErrPanic
		} else if next == nil {
			return nil
		}
		select {
		case <-next:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
