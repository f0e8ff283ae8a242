// Package mirror keeps a copy of a cluster's keys and history, at the cluster's
// own revisions, from a single watch.
package mirror

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	minRetry = 50 * time.Millisecond
	maxRetry = 500 * time.Millisecond
	// maxReseedDelay spares etcd from sending snapshots to a disk that is full.
	maxReseedDelay = 30 * time.Second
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

// A Mirror does nothing until Run.
type Mirror struct {
	up   *upstream.Upstream
	sink Sink
	log  *zap.Logger
	// reconfigured tells of new settings.
	settings     atomic.Pointer[Settings]
	reconfigured wake.Signal

	// floor belongs to the history being followed.
	floor atomic.Pointer[floor]
	// live is the session that has been shown to continue the sink's history.
	live atomic.Pointer[session]
	// changed tells of a new live session, or of its progress.
	changed wake.Signal
	// provenPrefix is that of the last store that was live.
	provenPrefix         atomic.Pointer[string]
	reseeds, watches     atomic.Int64
	checked, differences atomic.Int64
	meter                lagMeter
	// published is the sink's store, or nil.
	published   atomic.Pointer[Store]
	directReads *semaphore.Weighted

	faultMu sync.Mutex
	fault   error

	// The rest belongs to Run and its session.
	store *Store
	// last is the store's last revision, and served the sink's. They differ only
	// while the sink has not adopted the store.
	last, served mark
	adopted      bool
	// rescoped says that served is of another prefix. lastLive is the link of the last session that was live.
	rescoped bool
	lastLive *upstream.Link
	// unproven is whether the store was kept, and has not been live since. source is the
	// Settings' with which it last was.
	unproven bool
	source   string
	timeline timeline
	checks   checks
	// servedKeys may stand in for the sink's last store, until it adopts the next.
	servedKeys *fingerprint
	// seededAt is when the last seeding began, and outrunAt when a store was last given up
	// for a quicker way back.
	seededAt, outrunAt time.Time
	// startedAt is when Run began, and announced the seededAt of the last store that the log calls ready.
	startedAt, announced time.Time
	// seedSpeed is in bytes a second.
	seedSpeed  float64
	stallLimit time.Duration
	// minBacklog is a field so that a test need not write so much.
	minBacklog int64
	// oversized is whether the last session ended on a response over 2 GiB.
	oversized bool
	// logged is the last fault in the log.
	logged string
}

// New returns a mirror of up.
func New(up *upstream.Upstream, log *zap.Logger) *Mirror {
	m := &Mirror{
		up: up, log: log, fault: errors.New("the mirror is not seeded yet"), directReads: semaphore.NewWeighted(maxDirectReads),
		stallLimit: minStall, minBacklog: minBacklog, seedSpeed: seedSpeed(0, 0),
	}
	m.settings.Store(new(Settings))
	return m
}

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
	differences := m.differences.Load()
	stats := Stats{
		Floor: m.Floor(), Lag: m.meter.lag(time.Now()), Watches: m.watches.Load(), Reseeds: m.reseeds.Load(),
		Checks: m.checked.Load() + differences, Differences: differences,
	}
	if store := m.published.Load(); store != nil {
		stats.Horizon = store.Horizon()
	}
	return stats
}

// cluster is the ID of the one that is mirrored, or 0.
func (m *Mirror) cluster() uint64 {
	if f := m.floor.Load(); f != nil {
		return f.cluster
	}
	return 0
}

// publish gives the sink and the readers a store.
func (m *Mirror) publish(store *Store) {
	m.published.Store(store)
	m.sink.Adopt(store)
}

// suspend takes it from both.
func (m *Mirror) suspend(fault error) {
	m.published.Store(nil)
	m.sink.Suspend(fault)
}

// Fault says why the mirror is not following etcd closely, or is nil.
func (m *Mirror) Fault() error {
	if m.live.Load() != nil {
		if lag, limit := m.meter.lag(time.Now()), cmp.Or(m.settings.Load().MaxLag, defaultMaxLag); lag > limit {
			return lagFault{lag.Round(time.Millisecond), limit}
		}
		return nil
	}
	m.faultMu.Lock()
	defer m.faultMu.Unlock()
	return m.fault
}

func (m *Mirror) setFault(err error) {
	m.faultMu.Lock()
	defer m.faultMu.Unlock()
	m.fault = err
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

// Run follows etcd until ctx ends or a session panics, and then removes the store or keeps it.
func (m *Mirror) Run(ctx context.Context, sink Sink) (err error) {
	m.sink = sink
	defer m.discard()
	m.startedAt, m.checks.lastAt = time.Now(), time.Now()
	m.takeKept()
	err = m.followMembers(ctx)
	sound := m.store != nil && !errors.Is(err, contain.ErrPanic) && !errors.Is(err, errDiverged)
	if sound && m.settings.Load().Keep {
		if failure := m.keep(); failure != nil {
			m.log.Warn("cannot keep the mirror", zap.Error(failure))
		} else {
			m.log.Info("kept the mirror for the next start")
		}
	}
	return err
}

func (m *Mirror) followMembers(ctx context.Context) error {
	reconnect, reseed := wake.NewBackoff(minRetry, maxRetry), wake.NewBackoff(minRetry, maxReseedDelay)
	for {
		link, err := m.link(ctx)
		if err != nil {
			return err
		}
		began := time.Now()
		err = m.follow(ctx, link)
		if ctx.Err() != nil || errors.Is(err, contain.ErrPanic) {
			return err
		}
		if errors.Is(err, errDiverged) {
			link.SetLandmark(nil)
		}
		retry, calm := &reconnect, maxRetry
		if m.recover(err) {
			retry, calm = &reseed, maxReseedDelay
		}
		if time.Since(began) > calm {
			retry.Reset()
		}
		m.up.Recheck()
		// A new link may be a new config, which is worth trying at once.
		pause, unbind := link.Bind(ctx)
		retry.Sleep(pause)
		unbind()
	}
}

// recover deals with the end of a session, and reports whether the next one
// must seed because of it.
func (m *Mirror) recover(err error) (costly bool) {
	m.setFault(err)
	m.oversized = status.Code(err) == codes.ResourceExhausted
	repeated := m.logged == err.Error()
	m.logged = err.Error()

	if errors.Is(err, errNewPrefix) {
		m.rescoped = m.rescoped || m.served.upTo > 0
		m.discard()
		return false
	}
	if errors.Is(err, errDiverged) {
		at := head{cluster: m.floor.Load().cluster, rev: m.Floor()}
		if d, ok := errors.AsType[divergence](err); ok {
			at = d.at
		}
		m.published.Store(nil)
		m.sink.Replace(at.rev)
		m.served, m.servedKeys, m.rescoped = mark{}, nil, false
		m.meter.reset()
		m.floor.Store(&floor{cluster: at.cluster})
	}
	behind := errors.Is(err, errOvertaken) || errors.Is(err, errOutrun)
	broken := errors.Is(err, ErrStore) || errors.Is(err, errDiverged)
	lost := behind || broken
	lasting := errors.Is(err, upstream.ErrCredential) || errors.Is(err, errUnsuitable) || broken && !m.adopted && !m.unproven
	switch {
	case lost && m.unproven:
		m.log.Warn("the kept mirror is of no use, so it is seeded again", zap.Error(err))
	case behind:
		m.log.Warn("the mirror is too far behind, and seeds again", zap.Error(err))
	case broken || lasting && !repeated:
		m.log.Error("the mirror cannot go on", zap.Error(err))
	case !repeated:
		m.log.Warn("the mirror's watch ended", zap.Error(err))
	}
	if behind && m.adopted {
		// Without it, the watches that compaction overtakes are only cancelled.
		m.servedKeys, _ = fingerprintOf(m.store)
	}
	if lost && m.store != nil {
		m.reseeds.Add(1)
		m.discard()
	}
	if lasting {
		m.adopted = false
		m.suspend(PublicFault(err))
	} else if time.Since(m.startedAt) >= awayAfter && m.up.Fault() != nil {
		m.offerKept()
	}
	return lost
}

func (m *Mirror) discard() {
	if m.store == nil {
		return
	}
	m.suspend(nil)
	if err := m.store.Close(); err != nil {
		m.log.Warn("cannot remove the mirror's files", zap.Error(err))
	}
	m.store, m.adopted, m.unproven = nil, false, false
}
