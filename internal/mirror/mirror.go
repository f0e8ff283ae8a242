// Package mirror keeps a copy of a cluster's keys and history, at the cluster's
// own revisions, from a single watch.
package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A Sink is told what happens to the mirror, one call at a time.
type Sink interface {
	// Adopt gives it a store that has caught up with etcd. Unless Replace came
	// first, the store continues the history of the one before.
	Adopt(*Store)
	// Apply gives it the next revision, which is already in the store.
	Apply([]Change)
	// Advance says that the revisions up to rev have no changes.
	Advance(rev int64)
	// Compact comes before the store drops the history before rev.
	Compact(rev int64)
	// Suspend takes the store away. A fault says why another may be long in coming.
	Suspend(fault error)
	// Replace says that the history so far is void. The new one has reached rev.
	Replace(rev int64)
}

const defaultMaxLag = 5 * time.Second

// Settings are what the config says of the mirror. The zero value mirrors every key, as etcd has it.
type Settings struct {
	// Prefix is that of the only keys to mirror.
	Prefix string

	// Dir is where the next store goes.
	Dir string
	// MaxLag is how far behind etcd the mirror may be without a Fault. Zero is defaultMaxLag.
	MaxLag time.Duration

	// Keep has the store left on disk at the end, and looked for at the start. Name tells it from
	// those of other clusters in the directory, and Source says how the cluster is found.
	Keep         bool
	Name, Source string

	// History is how long to keep what etcd has compacted, within HistorySize bytes.
	History     time.Duration
	HistorySize int64

	// Check is between comparisons with etcd. Zero is none.
	Check time.Duration
}

// A Mirror is what any goroutine may know of the copy. All that only its writer needs is in a
// replicator. It does nothing until Run.
type Mirror struct {
	up  *upstream.Upstream
	log *zap.Logger

	// settings is never nil, and reconfigured tells of new ones.
	settings     atomic.Pointer[Settings]
	reconfigured wake.Signal

	// published is the sink's store, or nil. It outlasts a session, and so may be stale.
	published atomic.Pointer[Store]
	// live is the session that has shown etcd's history to be the store's, and has caught up. While
	// that is nil, fault says why; fault itself is never nil.
	live  atomic.Pointer[session]
	fault atomic.Pointer[error]
	// provenPrefix is that of the last session that was live.
	provenPrefix atomic.Pointer[string]
	// changed tells of a change of live, of that session's progress, and of new settings.
	changed wake.Signal

	// floor is of the history being followed, and is replaced with that. It is nil until etcd has
	// answered, or a kept store is open.
	floor atomic.Pointer[floor]
	meter lagMeter
	// counts are for Stats.
	counts struct{ watches, reseeds, checks, differences atomic.Int64 }

	// directReads bounds the calls of Read that are at etcd.
	directReads *semaphore.Weighted
}

// New returns a mirror of up.
func New(up *upstream.Upstream, log *zap.Logger) *Mirror {
	m := &Mirror{up: up, log: log, directReads: semaphore.NewWeighted(maxDirectReads)}
	m.settings.Store(new(Settings))
	m.fault.Store(new(errors.New("the mirror is not seeded yet")))
	return m
}

// Configure must come before Run, and may be called again at any time. A new Prefix means a new seeding.
func (m *Mirror) Configure(s Settings) {
	m.up.Confine(s.Prefix)
	m.settings.Store(&s)
	m.reconfigured.Broadcast()
	m.changed.Broadcast()
}

// Run follows etcd and reports to sink until ctx ends or a session panics. It then removes the
// store, or keeps it.
func (m *Mirror) Run(ctx context.Context, sink Sink) error { return newReplicator(m, sink).run(ctx) }

// Stats is a Mirror's state at one moment.
type Stats struct {
	// Floor is the highest revision known to exist. Horizon is etcd's last compaction, or 0 while
	// the sink has no store.
	Floor, Horizon int64
	// Lag is the age of the oldest write that the mirror lacks, or may lack while etcd does not
	// answer. It is true to about a second.
	Lag time.Duration
	// Watches counts those open on etcd, and Reseeds the stores that had to be given up.
	Watches, Reseeds int64
	// Checks counts the comparisons with etcd, and Differences those that found one.
	Checks, Differences int64
}

// Stats asks etcd nothing.
func (m *Mirror) Stats() Stats {
	stats := Stats{
		Floor: m.Floor(), Lag: m.meter.lag(time.Now()), Watches: m.counts.watches.Load(), Reseeds: m.counts.reseeds.Load(),
		Checks: m.counts.checks.Load(), Differences: m.counts.differences.Load(),
	}
	if store := m.published.Load(); store != nil {
		stats.Horizon = store.Horizon()
	}
	return stats
}

// CurrentAt is when the mirror was last known to lack nothing, or zero.
func (m *Mirror) CurrentAt() time.Time { return m.meter.currentAt() }

// cluster is the ID of the one that is mirrored, or 0.
func (m *Mirror) cluster() uint64 {
	if f := m.floor.Load(); f != nil {
		return f.cluster
	}
	return 0
}

// Fault says why the mirror is not following etcd closely, or is nil.
func (m *Mirror) Fault() error {
	if m.live.Load() == nil {
		return *m.fault.Load()
	}
	if lag, limit := m.meter.lag(time.Now()), cmp.Or(m.settings.Load().MaxLag, defaultMaxLag); lag > limit {
		return lagFault{lag.Round(time.Millisecond), limit}
	}
	return nil
}

type lagFault struct{ lag, limit time.Duration }

func (f lagFault) Error() string {
	return fmt.Sprintf("the mirror is %s behind etcd, and max_lag is %s", f.lag, f.limit)
}

// PublicFault returns as much of a fault as any caller may be told. The rest may have etcd's
// addresses, the proxy's user or a path.
func PublicFault(fault error) error {
	if errors.Is(fault, errUnsuitable) || errors.As(fault, new(lagFault)) {
		return fault
	}
	kind := errors.New("the mirror of etcd is not current")
	for _, known := range []error{upstream.ErrCredential, ErrStore, errDiverged} {
		if errors.Is(fault, known) {
			kind = known
		}
	}
	return fmt.Errorf(`%w; "caddy etcd status" gives the cause`, kind)
}

// A floor is the highest revision that any client has been told of.
type floor struct {
	cluster uint64
	rev     atomic.Int64
}

// Floor is the highest revision known to exist. The mirror may be behind it.
func (m *Mirror) Floor() int64 {
	if f := m.floor.Load(); f != nil {
		return f.rev.Load()
	}
	return 0
}

// Observe must be told the header of every reply before a client gets it. No
// watch "from now" then shows that client a write that it has already seen.
func (m *Mirror) Observe(cluster uint64, rev int64, term uint64) {
	m.raiseFloor(cluster, rev)
	m.up.ObserveTerm(cluster, term)
}

func (m *Mirror) raiseFloor(cluster uint64, rev int64) {
	for f := m.floor.Load(); f != nil && f.cluster == cluster; {
		if old := f.rev.Load(); rev <= old || f.rev.CompareAndSwap(old, rev) {
			return
		}
	}
}
