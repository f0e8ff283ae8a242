package mirror

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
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

// A replicator runs one session after another, and has what must outlast each. Its fields belong
// to Run's goroutine. During a session they are under that one's lock, unless they say otherwise.
type replicator struct {
	*Mirror
	sink Sink

	replica
	served served
	pacing pacing
	// lastLive is of the last session that was live: its link, and the Source of its Settings. A kept
	// store brings the source from the process before.
	lastLive struct {
		link   *upstream.Link
		source string
	}

	startedAt time.Time
	// logged is the last fault in the log since a session was live.
	logged string
}

// A storeState says whether the sink has the store, and whether that has been compared with etcd.
//
// Seeding makes a store that is withheld, and opening an earlier process's makes one that is kept.
// A session that goes live makes any store serving. The sink loses a store again after a lasting
// fault, and when it is written before a sample has been compared: serving then becomes withheld,
// and offered becomes kept. A store can be given up in any state.
type storeState uint8

const (
	// absent: there is no store, and the next session seeds one.
	absent storeState = iota
	// withheld: the store was seeded or has been live in this process. The sink does not have it.
	withheld
	// serving: the sink has it, and is told of each write to it.
	serving
	// kept: an earlier process left it, and no session has been live since. The sink does not have it.
	kept
	// offered: as kept, but the sink has it, as etcd was away. Followers read it, and watches wait.
	offered
)

func (s storeState) withSink() bool { return s == serving || s == offered }
func (s storeState) unproven() bool { return s == kept || s == offered }

// A replica is the store, and all that is given up with it.
type replica struct {
	state storeState
	// store is nil just when the state is absent.
	store *Store
	// last is the store's last revision.
	last     mark
	timeline timeline
	checks   checks
	// seededAt is when its seeding or opening began. It is zero once the log has called it ready.
	seededAt time.Time
}

// served is the history that the sink has been given. It outlasts a store, as the next one has to be
// shown to continue it. It is zero before the first store, and after Replace.
type served struct {
	// mark is the replica's last for as long as the sink has the store.
	mark
	// keys may stand in for a store that was given up for being behind, and is otherwise nil.
	keys *fingerprint
	// otherPrefix says that mirror_prefix has changed since, so that no changes can be compared.
	otherPrefix bool
}

// pacing is what earlier sessions have learned of the link and the cluster. During a session,
// stallLimit is under its lock, and the rest belongs to its poll.
type pacing struct {
	// seedSpeed is in bytes a second, and above zero.
	seedSpeed float64
	// outrunAt is when a store was last given up for a quicker way back, which takes a backlog of
	// minBacklog. That is a field so that a test need not write so much.
	outrunAt   time.Time
	minBacklog int64
	// stallLimit is how long the feed may be silent. Each revision sets it back to minStall.
	stallLimit time.Duration
	// fragment is whether the last session ended on a response over 2 GiB.
	fragment bool
}

func newReplicator(m *Mirror, sink Sink) *replicator {
	return &replicator{
		Mirror: m, sink: sink, startedAt: time.Now(),
		pacing: pacing{seedSpeed: seedSpeed(0, 0), minBacklog: minBacklog, stallLimit: minStall},
	}
}

func (r *replicator) run(ctx context.Context) error {
	defer r.discard()
	r.takeKept()
	err := r.followMembers(ctx)
	sound := r.state != absent && !errors.Is(err, contain.ErrPanic) && !errors.Is(err, errDiverged)
	if sound && r.settings.Load().Keep {
		if failure := r.keep(); failure != nil {
			r.log.Warn("cannot keep the mirror", zap.Error(failure))
		} else {
			r.log.Info("kept the mirror for the next start")
		}
	}
	return err
}

func (r *replicator) followMembers(ctx context.Context) error {
	reconnect, reseed := wake.NewBackoff(minRetry, maxRetry), wake.NewBackoff(minRetry, maxReseedDelay)
	for {
		link, err := r.awaitLink(ctx)
		if err != nil {
			return err
		}
		began := time.Now()
		err = r.follow(ctx, link)
		if ctx.Err() != nil || errors.Is(err, contain.ErrPanic) {
			return err
		}
		if errors.Is(err, errDiverged) {
			link.SetKnownPut(nil)
		}
		retry, calm := &reconnect, maxRetry
		if r.afterSession(err) {
			retry, calm = &reseed, maxReseedDelay
		}
		if time.Since(began) > calm {
			retry.Reset()
		}
		r.up.Recheck()
		// A new link may be a new config, which is worth trying at once.
		pause, unbind := link.Bind(ctx)
		retry.Sleep(pause)
		unbind()
	}
}

// afterSession deals with the cause of a session's end, and reports whether the next one must
// seed because of it.
func (r *replicator) afterSession(err error) (lost bool) {
	r.fault.Store(&err)
	r.pacing.fragment = status.Code(err) == codes.ResourceExhausted
	repeated := r.logged == err.Error()
	r.logged = err.Error()

	if errors.Is(err, errNewPrefix) {
		r.served.otherPrefix = r.served.upTo > 0
		r.discard()
		return false
	}
	if errors.Is(err, errDiverged) {
		at := head{cluster: r.cluster(), rev: r.Floor()}
		if d, ok := errors.AsType[divergence](err); ok {
			at = d.at
		}
		r.replace(at.rev)
		r.meter.reset()
		r.floor.Store(&floor{cluster: at.cluster})
	}
	behind := errors.Is(err, errOvertaken) || errors.Is(err, errOutrun)
	broken := errors.Is(err, ErrStore) || errors.Is(err, errDiverged)
	lost = behind || broken
	// A store that breaks on its way to the sink is likely to be followed by another that does.
	brokeEarly := broken && (r.state == absent || r.state == withheld)
	lasting := brokeEarly || errors.Is(err, upstream.ErrCredential) || errors.Is(err, errUnsuitable)
	switch {
	case lost && r.state.unproven():
		r.log.Warn("the kept mirror is of no use, so it is seeded again", zap.Error(err))
	case behind:
		r.log.Warn("the mirror is too far behind, and seeds again", zap.Error(err))
	case broken || lasting && !repeated:
		r.log.Error("the mirror cannot go on", zap.Error(err))
	case !repeated:
		r.log.Warn("the mirror's watch ended", zap.Error(err))
	}
	if behind && r.state.withSink() {
		// Without it, the watches that compaction overtakes are only cancelled.
		r.served.keys, _ = fingerprintOf(r.store)
	}
	if lost && r.state != absent {
		r.counts.reseeds.Add(1)
		r.discard()
	}
	if lasting {
		r.withhold(PublicFault(err))
	} else if time.Since(r.startedAt) >= awayAfter && r.up.Fault() != nil {
		r.offerKept()
	}
	return lost
}

// publish gives the store to the sink and to readers, in the state serving or offered.
func (r *replicator) publish(state storeState) {
	r.state, r.served = state, served{mark: r.last}
	r.published.Store(r.store)
	r.sink.Adopt(r.store)
}

// withhold takes the store from both, if they have it. A fault says why another may be long in coming.
func (r *replicator) withhold(fault error) {
	switch r.state {
	case serving:
		r.state = withheld
	case offered:
		r.state = kept
	}
	r.published.Store(nil)
	r.sink.Suspend(fault)
}

// replace voids what the sink was served. The store is given up or published next.
func (r *replicator) replace(rev int64) {
	r.served = served{}
	r.published.Store(nil)
	r.sink.Replace(rev)
}

// discard gives the store up.
func (r *replicator) discard() {
	if r.state == absent {
		return
	}
	r.withhold(nil)
	if err := r.store.Close(); err != nil {
		r.log.Warn("cannot remove the mirror's files", zap.Error(err))
	}
	r.replica = replica{}
}
