// Package mirror keeps a copy of a cluster's keys and history, at the cluster's
// own revisions, from a single watch.
package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// DefaultMaxLag is how far behind etcd a mirror may be, unless it is told otherwise.
const DefaultMaxLag = 5 * time.Second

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
	dir  atomic.Pointer[string]

	// floor belongs to the history being followed.
	floor atomic.Pointer[floor]
	// live is the session that has been shown to continue the sink's history.
	live atomic.Pointer[session]
	// changed tells of a new live session, or of its progress.
	changed          wake.Signal
	reseeds, watches atomic.Int64
	meter            lagMeter
	maxLag           atomic.Int64

	faultMu sync.Mutex
	fault   error

	// The rest belongs to Run and its session.
	store *Store
	// last is the store's last revision, and served the sink's. They differ only
	// while the sink has not adopted the store.
	last, served mark
	adopted      bool
	// servedKeys may stand in for the sink's last store, until it adopts the next.
	servedKeys *fingerprint
	// seededAt is when the last seeding began, and outrunAt when a store was last given up
	// for a quicker way back.
	seededAt, outrunAt time.Time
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

// New returns a mirror of up that reports to sink.
func New(up *upstream.Upstream, sink Sink, log *zap.Logger) *Mirror {
	return &Mirror{
		up: up, sink: sink, log: log, fault: errors.New("the mirror is not seeded yet"),
		stallLimit: minStall, minBacklog: minBacklog,
	}
}

// SetDir says where the next store goes. It must be called before Run.
func (m *Mirror) SetDir(dir string) { m.dir.Store(&dir) }

// SetMaxLag says how far behind etcd the mirror may be without a Fault. Zero is the default.
func (m *Mirror) SetMaxLag(limit time.Duration) { m.maxLag.Store(int64(limit)) }

// Lag is the age of the oldest write that the mirror lacks, or may lack while etcd does not
// answer. It is true to about a second.
func (m *Mirror) Lag() time.Duration { return m.meter.lag(time.Now()) }

// Reseeds counts the stores that had to be given up.
func (m *Mirror) Reseeds() int64 { return m.reseeds.Load() }

// Watches counts the watches open on etcd.
func (m *Mirror) Watches() int64 { return m.watches.Load() }

// Fault says why the mirror is not following etcd closely, or is nil.
func (m *Mirror) Fault() error {
	if m.live.Load() != nil {
		if lag, limit := m.Lag(), cmp.Or(time.Duration(m.maxLag.Load()), DefaultMaxLag); lag > limit {
			return fmt.Errorf("the mirror is %s behind etcd, and max_lag is %s", lag.Round(time.Millisecond), limit)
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

// Observe raises the floor to the revision of a reply.
func (m *Mirror) Observe(cluster uint64, rev int64) {
	for f := m.floor.Load(); f != nil && f.cluster == cluster; {
		if old := f.rev.Load(); rev <= old || f.rev.CompareAndSwap(old, rev) {
			return
		}
	}
}

// Run follows etcd until ctx ends or a session panics, and then removes the store.
func (m *Mirror) Run(ctx context.Context) error {
	defer m.discard()
	reconnect, reseed := wake.NewBackoff(minRetry, maxRetry), wake.NewBackoff(minRetry, maxReseedDelay)
	for {
		link, err := m.up.Link(ctx)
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

	if errors.Is(err, errDiverged) {
		at := head{cluster: m.floor.Load().cluster, rev: m.Floor()}
		if d, ok := errors.AsType[divergence](err); ok {
			at = d.at
		}
		m.sink.Replace(at.rev)
		m.served, m.servedKeys = mark{}, nil
		m.meter.reset()
		m.floor.Store(&floor{cluster: at.cluster})
	}
	behind := errors.Is(err, errOvertaken) || errors.Is(err, errOutrun)
	broken := errors.Is(err, ErrStore) || errors.Is(err, errDiverged)
	lost := behind || broken
	lasting := errors.Is(err, upstream.ErrCredential) || errors.Is(err, errUnsuitable) || broken && !m.adopted
	switch {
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
		m.sink.Suspend(err)
	}
	return lost
}

func (m *Mirror) discard() {
	if m.store == nil {
		return
	}
	m.sink.Suspend(nil)
	if err := m.store.Close(); err != nil {
		m.log.Warn("cannot remove the mirror's files", zap.Error(err))
	}
	m.store, m.adopted = nil, false
}
