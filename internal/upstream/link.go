package upstream

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A Link is the proxy's stay at one member. What is worth starting again at the
// next member, such as the mirror's watch, binds itself to it.
type Link struct {
	choice   *choice
	endpoint Endpoint
	history  *history
	user     string
	ctx      context.Context
	end      context.CancelFunc
}

// Link waits for a member, or for ErrStopped.
func (ch *choice) Link(ctx context.Context) (link *Link, err error) {
	err = ch.mu.await(ctx, func() bool {
		link = ch.link
		return link != nil || ch.conns.stopped
	})
	if err == nil && link == nil {
		return nil, ErrStopped
	}
	return link, err
}

func (ch *choice) unlink() {
	if ch.link != nil {
		ch.link.end()
	}
	ch.link, ch.primary = nil, nil
}

// Context ends when the proxy leaves the member.
func (l *Link) Context() context.Context { return l.ctx }

// Own is Upstream.Own, for as long as the link lasts.
func (l *Link) Own() grpc.ClientConnInterface {
	return poolConn{conns: l.choice.conns, key: poolKey{class: ownCalls}, link: l}
}

// Bind returns a context that ends with ctx or with the link.
func (l *Link) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := contain.OnDone(l.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// SetKnownPut gives a put from the cluster's history, as late a one as is known, by
// which new connections are tested. It is nil if none is known.
func (l *Link) SetKnownPut(kv *mvccpb.KeyValue) { l.history.knownPut.Store(kv) }
