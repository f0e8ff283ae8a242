package upstream

import (
	"context"
	"fmt"
	"slices"
	"time"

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

// SetLandmark is SetKnownPut.
func (l *Link) SetLandmark(kv *mvccpb.KeyValue) { l.SetKnownPut(kv) }

// currentPrimary takes the lock.
func (ch *choice) currentPrimary() (*conn, rank) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.primary, ch.primary.rank()
}

// hasMember takes the lock.
func (ch *choice) hasMember() bool {
	_, rank := ch.currentPrimary()
	return rank != unusable
}

// Recheck has the current member probed now.
func (ch *choice) Recheck() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.primary != nil {
		ch.primary.probeNow.Ring()
	}
}

// ServedSince reports whether the current member has made a linearizable read for
// the proxy since t.
func (ch *choice) ServedSince(t time.Time) bool {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.servedAt.After(t)
}

// Confine says that the proxy's own credential need read only the keys under a prefix.
func (ch *choice) Confine(prefix string) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.prefix = prefix
}

// confinedTo takes the lock.
func (ch *choice) confinedTo() string {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.prefix
}

// Looped reports whether a request with these ViaKey values came from here.
func (ch *choice) Looped(via []string) bool { return slices.Contains(via, ch.id) }

// An Origin is the part of a response header that says who answered.
type Origin struct {
	Cluster, Member, Term uint64
}

// Origin describes the current member, at the highest term seen.
func (ch *choice) Origin() Origin { return *ch.origin.Load() }

// ObserveTerm takes note of a reply's raft term.
func (ch *choice) ObserveTerm(cluster, term uint64) {
	for {
		old := ch.origin.Load()
		if cluster != old.Cluster || term <= old.Term || ch.origin.CompareAndSwap(old, &Origin{cluster, old.Member, term}) {
			return
		}
	}
}

// page is get at the address in use, for a request that has passed the proxies in via.
func (ch *choice) page(ctx context.Context, path string, via []string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, failoverWait)
	defer cancel()
	c, err := ch.conns.acquire(ctx, poolKey{class: ownCalls})
	if err != nil {
		return nil, err
	}
	c.release()
	// The page comes over a connection of its own, which cannot prove itself.
	var shared bool
	c.mu.with(func() { shared = time.Since(c.address.foreignAt) < takeoverWait })
	if shared {
		return nil, fmt.Errorf("%s also leads to another cluster", c.endpoint)
	}
	return c.get(ctx, path, append(slices.Clip(via), ch.id))
}
