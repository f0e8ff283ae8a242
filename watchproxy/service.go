package watchproxy

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// Limits bound the watches of streams. A zero limit is no limit.
type Limits struct {
	// Watches bounds all the streams that share Used, which may be nil if it is 0.
	Watches          int64
	Used             *atomic.Int64
	WatchesPerStream int64
}

// WatchOptions are a handler's settings for its watch streams.
type WatchOptions struct {
	Namespace keyspace.Namespace
	// ProgressInterval is between notifications to a quiet watch that wants them.
	ProgressInterval time.Duration
	Limits           Limits
}

// A watchCall is one call of the Watch service. The handler's goroutine reads
// its requests, and its connection's writer sends the responses.
type watchCall struct {
	*Proxy
	call      *rpc.Stream
	stream    *hub.Stream
	namespace keyspace.Namespace
	token     string
	// failed is set by the first write that fails, after which nothing may be sent: a
	// client would resume from it, and miss what was lost. It belongs to Send.
	failed bool
}

// Watch serves one stream of etcd's Watch service.
func (p *Proxy) Watch(call *rpc.Stream, opts WatchOptions) error {
	c := &watchCall{Proxy: p, call: call, namespace: opts.Namespace, token: upstream.Token(call.Metadata())}
	conn := p.connections.join(p.hub, call.Connection())
	defer p.connections.leave(call.Connection())
	var err error
	c.stream, err = conn.Open(c, hub.Options{Strip: len(opts.Namespace), Limits: hub.Limits(opts.Limits), ProgressInterval: opts.ProgressInterval, Joins: true})
	if err != nil {
		return err
	}
	defer c.stream.Close()

	err = c.read()
	if errors.Is(err, io.EOF) {
		// A client that has nothing more to say still listens.
		<-call.Context().Done()
	}
	call.Abort(err)
	err = context.Cause(call.Context())
	if status.Code(err) == codes.Unavailable && !errors.Is(err, rpctypes.ErrGRPCNoLeader) {
		c.stream.Bookmark()
	}
	return err
}

func (c *watchCall) Abort(cause error) { c.call.Abort(cause) }

func (c *watchCall) Send(entries []wire.Entry) {
	if c.failed {
		return
	}
	err := contain.Do(func() error {
		if err := wire.Write(c.call, c.up.Origin(), entries); err != nil {
			return err
		}
		return c.call.Flush()
	})
	if c.failed = err != nil; c.failed {
		c.call.Abort(err)
	}
}

func (c *watchCall) read() error {
	for {
		// Replies to requests that came together go out together.
		if !c.call.Buffered() {
			c.stream.Flush()
		}
		msg, err := c.call.Recv()
		if err != nil {
			return err
		}
		req, err := wire.Decode(msg)
		if err != nil {
			return err
		}
		switch req.Kind {
		case wire.CreateWatch:
			err = c.create(&req.Create)
		case wire.CancelWatch:
			err = c.stream.Cancel(c.call.Context(), req.ID)
		case wire.RequestProgress:
			err = c.stream.RequestProgress(c.call.Context())
		}
		if err != nil {
			return err
		}
	}
}

// create makes etcd's checks, in etcd's order.
func (c *watchCall) create(req *wire.Create) error {
	ctx, s := c.call.Context(), c.stream
	if len(req.Key) == 0 {
		req.Key = []byte(keyspace.Lowest)
	}
	req.Key, req.End = c.namespace.Range(req.Key, req.End)
	if req.Start < 0 {
		return s.Refuse(ctx, rpctypes.ErrCompacted.Error(), hub.ReasonInvalid)
	}
	if !c.auth.Unrestricted(c.token) || keyspace.Inverted(req.Key, req.End) {
		s.Flush()
		switch err := c.auth.Check(ctx, c.token, req.Key, req.End); {
		case upstream.Denied(err):
			return s.Refuse(ctx, authz.Refusal(err).Error(), hub.ReasonDenied)
		case err != nil:
			return err
		}
	}
	return s.Create(ctx, req)
}
