// Package watchproxy serves etcd's Watch service, and reads, from a mirror that
// one watch on the cluster keeps current.
//
// Its methods are for this module's own packages. Other Caddy modules follow a
// prefix through the etcd app; see the caddymodule package.
package watchproxy

import (
	"cmp"
	"context"
	"runtime"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
)

// ErrNamespaced is the refusal of a snapshot by a handler with a namespace. A
// proxy that gets it from its upstream says why that upstream is of no use.
var ErrNamespaced = mirror.ErrNamespaced

// maxShards is low because each shard reads history for itself.
const maxShards = 8

// A Proxy is one cluster's mirror and the watches on it.
type Proxy struct {
	up          *upstream.Upstream
	auth        *authz.Authorizer
	mirror      *mirror.Mirror
	hub         *hub.Hub
	connections *connections
	followers   followers
	rechecks    rechecks
	stopwatch   *stopwatch
	directReads *semaphore.Weighted
}

// New returns a Proxy that does nothing until Run.
func New(up *upstream.Upstream, auth *authz.Authorizer, log *zap.Logger) *Proxy {
	p := &Proxy{up: up, auth: auth, connections: &connections{open: map[uint64]*connection{}}, directReads: semaphore.NewWeighted(maxDirectReads)}
	p.hub = hub.New(min(maxShards, max(2, runtime.GOMAXPROCS(0))), func() int64 { return p.mirror.Floor() })
	p.stopwatch = &stopwatch{Sink: p.hub}
	p.mirror = mirror.New(up, p.stopwatch, log)
	return p
}

// SetDir says where the next seeding puts its file. It must come before Run.
func (p *Proxy) SetDir(dir string) { p.mirror.SetDir(dir) }

// SetMaxLag says how far behind the cluster the mirror may be without a Fault. Zero is the default.
func (p *Proxy) SetMaxLag(limit time.Duration) { p.mirror.SetMaxLag(limit) }

// Configure may be called at any time.
func (p *Proxy) Configure(s mirror.Settings) {
	p.up.Confine(s.Prefix)
	p.mirror.Configure(s)
}

// Run follows the cluster until ctx ends.
func (p *Proxy) Run(ctx context.Context) {
	var running contain.Group
	defer running.Wait()
	running.Go(func() { p.hub.Run(ctx) })
	running.Go(func() { p.recheckWatches(ctx) })
	if err := contain.Do(func() error { return p.mirror.Run(ctx) }); ctx.Err() == nil {
		p.hub.Wreck(status.Errorf(codes.Unavailable, "etcd_proxy: %s", status.Convert(err).Message()))
	}
}

// Fault says why watches are not served or the mirror is not following the cluster, or is nil.
func (p *Proxy) Fault() error { return cmp.Or(p.hub.Fault(), p.mirror.Fault()) }

// Observe must be told the header of every reply before a client gets it. No
// watch "from now" then shows that client a write that it has already seen.
func (p *Proxy) Observe(cluster uint64, rev int64, term uint64) {
	p.mirror.Observe(cluster, rev)
	p.up.ObserveTerm(cluster, term)
}

// Sync returns once the mirror holds every write and compaction that was
// complete before the call. It fails if the mirror is not following the cluster.
func (p *Proxy) Sync(ctx context.Context) error {
	_, _, err := p.mirror.Barrier(ctx)
	return err
}

// Stats is a Proxy's state at one moment.
type Stats struct {
	// Revision is the mirror's; UpstreamRevision is the highest known to exist.
	Revision, UpstreamRevision, CompactRevision int64
	// UpstreamCompactRevision is etcd's, which is later if the mirror keeps more history.
	UpstreamCompactRevision int64
	// Lag is the age of the oldest write that the mirror lacks.
	Lag time.Duration
	// CatchingUp counts those of Watches that are being served from history.
	Watches, CatchingUp, Streams int64
	UpstreamWatches              int64
	// Reseeds and the rest count since the start.
	Reseeds int64
	// Checks counts the comparisons with etcd, and Differences those that found one.
	Checks, Differences int64
	// Events counts those queued, once for each watch.
	Events int64
	// Cancels counts ended and refused watches by reason.
	Cancels map[string]int64
}

// Stats returns the current state.
func (p *Proxy) Stats() Stats {
	h := p.hub.Stats()
	same, different := p.mirror.Checks()
	horizon := h.CompactRevision
	if store := p.hub.Store(); store != nil {
		horizon = store.Horizon()
	}
	return Stats{
		UpstreamCompactRevision: horizon, Checks: same + different, Differences: different,
		Revision: h.Revision, UpstreamRevision: max(h.Revision, p.mirror.Floor()), CompactRevision: h.CompactRevision,
		Watches: h.Watches, CatchingUp: h.CatchingUp, Streams: h.Streams, Cancels: h.Cancels, Events: h.Events,
		UpstreamWatches: p.mirror.Watches(), Reseeds: p.mirror.Reseeds(), Lag: p.mirror.Lag(),
	}
}
