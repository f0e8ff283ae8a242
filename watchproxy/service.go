package watchproxy

import (
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// Limits bound the watches of streams. A zero limit is no limit.
type Limits = hub.Limits

// WatchOptions are a handler's settings for its watch streams.
type WatchOptions struct {
	Namespace keyspace.Namespace
	// ProgressInterval is between notifications to a quiet watch that wants them.
	ProgressInterval time.Duration
	Limits           Limits
	// Observer, unless nil, is told of each request of the stream before that is carried out: the
	// range of a create as it is stored, and otherwise nil. It must not keep that.
	Observer func(key, end []byte)
}

// A watchCall is one call of the Watch service. It consumes the call's requests, and its
// connection's writer sends the responses.
type watchCall struct {
	*Proxy
	call      *rpc.Stream
	conn      *connection
	stream    *hub.Stream
	namespace keyspace.Namespace
	who       upstream.Credential
	observer  func(key, end []byte)
	// inquiries is nil unless a create waits for its permission.
	inquiries *inquiries
	// failed is set by the first write that fails, after which nothing may be sent: a
	// client would resume from it, and miss what was lost. It belongs to Send.
	failed bool
	// fromClientV3 is whether the client is etcd's own, which logs in for each stream.
	fromClientV3 bool
}

// Watch takes over one stream of etcd's Watch service, as its consumer.
func (p *Proxy) Watch(call *rpc.Stream, opts WatchOptions) (err error) {
	c := &watchCall{Proxy: p, call: call, namespace: opts.Namespace, observer: opts.Observer, who: upstream.CredentialOf(call.Context(), call.Metadata())}
	c.fromClientV3 = len(call.Metadata()[rpctypes.MetadataClientAPIVersionKey]) > 0
	c.conn = p.connections.join(p.hub, call.Connection())
	c.stream, err = c.conn.Open(c, hub.Options{Strip: len(opts.Namespace), Limits: opts.Limits, ProgressInterval: opts.ProgressInterval, Joins: true})
	if err != nil {
		p.connections.leave(call.Connection())
		return err
	}
	call.OnStall = c.conn.wake
	call.Consume(c)
	return nil
}

func (c *watchCall) Receive(msg []byte) error {
	req, err := wire.Decode(msg)
	if err != nil {
		return err
	}
	if req.Kind == wire.CreateWatch {
		return c.create(&req.Create)
	}
	c.observe(nil, nil)
	if err := c.settleInquiries(); err != nil {
		return err
	}
	switch req.Kind {
	case wire.CancelWatch:
		return c.stream.Cancel(c.call.Context(), req.ID)
	case wire.RequestProgress:
		c.mirror.Refresh(c.call.Context())
		return c.stream.RequestProgress(c.call.Context())
	}
	return nil
}

func (c *watchCall) observe(key, end []byte) {
	if c.observer != nil {
		c.observer(key, end)
	}
}

// Drained lets the replies to requests that came together go out together.
func (c *watchCall) Drained(bool) {
	if err := c.settleInquiries(); err != nil {
		c.call.Abort(err)
	}
	c.stream.Flush()
}

func (c *watchCall) Close(cause error) {
	defer c.connections.leave(c.call.Connection())
	c.dropInquiries()
	if status.Code(cause) == codes.Unavailable && !errors.Is(cause, rpctypes.ErrGRPCNoLeader) {
		c.stream.Bookmark()
	}
	c.stream.Close()
}

func (c *watchCall) Abort(cause error) { c.call.Abort(cause) }
func (c *watchCall) AddWatch() string  { return account.Of(c.call).AddWatch() }
func (c *watchCall) RemoveWatch()      { account.Of(c.call).RemoveWatch() }

func (c *watchCall) Send(entries []wire.Entry, othersWait bool) {
	if c.failed {
		return
	}
	if othersWait && !c.call.Detached() {
		c.conn.wake()
	}
	err := contain.Do(func() error {
		if err := wire.Write(c.call, c.up.Origin(), entries); err != nil {
			return err
		}
		if othersWait {
			return c.call.FlushSoon()
		}
		return c.call.Flush()
	})
	if c.failed = err != nil; c.failed {
		c.call.Abort(err)
	}
}

// create makes etcd's checks, in etcd's order.
func (c *watchCall) create(req *wire.Create) error {
	ctx, s, arrived := c.call.Context(), c.stream, time.Now()
	if len(req.Key) == 0 {
		req.Key = []byte(keyspace.Lowest)
	}
	req.Key, req.End = c.namespace.Range(req.Key, req.End)
	c.observe(req.Key, req.End)
	if err := c.mirror.AwaitFit(ctx); err != nil {
		return err
	}
	known := req.Start < 0 || c.auth.KnownSince(c.who, req.Key, req.End, time.Time{})
	if !known && c.inquire(*req, arrived) {
		return nil
	}
	switch err := c.settleInquiries(); {
	case err != nil || !known:
		return err
	case req.Start < 0:
		return s.Refuse(ctx, rpctypes.ErrCompacted.Error(), hub.ReasonInvalid)
	}
	id, created, err := s.Create(ctx, req)
	// The observer may have asked etcd about this very request.
	if created && !c.auth.KnownSince(c.who, req.Key, req.End, arrived) {
		c.rechecks.add(provisional{c, id})
	}
	return err
}
