package mirror

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// headTimeout bounds each question to etcd.
const headTimeout = 5 * time.Second

var (
	errMoved     = errors.New("moving to another member")
	errNewPrefix = errors.New("mirror_prefix has changed")
)

// A session is one watch on one member. It first proves that etcd's history is the store's: see
// resumption. It then catches up with start, and from there on it is the Mirror's live one.
type session struct {
	*replicator

	// These do not change once its goroutines run.
	link   *upstream.Link
	feed   *feed
	ctx    context.Context
	cancel context.CancelCauseFunc
	// prefix is the store's.
	prefix string
	// start is where etcd was when the session began.
	start head

	// mu keeps calls to the sink and writes to the store in one sequence. It guards the next three.
	mu sync.Mutex
	resumption
	// unbind keeps the store's failure from ending the session.
	unbind func() bool
	// compactTo is etcd's last compaction, which the store may be too far
	// behind to apply yet.
	compactTo int64

	// readable and applied are the store and its last revision, for those who do not hold mu. If the
	// sink has the store, it has been given that revision.
	readable atomic.Pointer[Store]
	applied  atomic.Int64

	// waiting is the round that the next read of the head will answer, and asked calls for that read.
	waiting atomic.Pointer[round]
	asked   wake.Bell
	// wanted asks for progress, and refreshing is closed by the answer to the next request for that.
	// progressed tells of any answer.
	wanted     wake.Bell
	refreshing atomic.Pointer[chan struct{}]
	progressed wake.Signal
	// replay belongs to poll, and is nil unless the mirror is far behind.
	replay *replay
}

func (s *session) isLive() bool { return s.live.Load() == s }

// follow runs one session, after seeding if there is no store.
func (r *replicator) follow(ctx context.Context, link *upstream.Link) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer contain.OnDone(link.Context(), func() { cancel(errMoved) })()
	s := &session{
		replicator: r, link: link, ctx: ctx, cancel: cancel, prefix: r.settings.Load().Prefix,
		asked: wake.NewBell(), wanted: wake.NewBell(), unbind: func() bool { return false },
	}
	if r.state != absent && r.store.prefix != s.prefix {
		return errNewPrefix
	}
	s.waiting.Store(newRound())
	s.refreshing.Store(new(make(chan struct{})))
	var heeding contain.Group
	defer func() { cancel(nil); heeding.Wait() }()
	heeding.Go(func() {
		if r.reconfigured.Until(ctx, func() bool { return r.settings.Load().Prefix != s.prefix }) == nil {
			cancel(errNewPrefix)
		}
	})
	defer func() { s.unbind(); s.closeFeed() }()

	if err := s.prepare(); err != nil {
		cancel(err)
		return causeOfEnd(ctx, err)
	}
	tasks := []func() error{s.receive, s.poll, s.giveDiskBack, s.keepChecking}
	if s.prefix != "" {
		tasks = append(tasks, s.askForProgress)
	}
	outcomes := make([]error, len(tasks))
	var running contain.Group
	for i, task := range tasks {
		running.Go(func() { outcomes[i] = contain.Do(task); cancel(outcomes[i]) })
	}
	running.Wait()
	err := causeOfEnd(ctx, append(outcomes, context.Cause(s.store.failed))...)
	r.fault.Store(&err)
	r.live.Store(nil)
	r.changed.Broadcast()
	return err
}

// causeOfEnd is why a session ended. That is the first cause, unless one that
// condemns the store came just after: it would not be found a second time.
func causeOfEnd(ctx context.Context, outcomes ...error) error {
	for _, kind := range []error{contain.ErrPanic, errDiverged, ErrStore} {
		for _, err := range outcomes {
			if errors.Is(err, kind) {
				return err
			}
		}
	}
	return context.Cause(ctx)
}

// use makes a store the session's, which then ends if that fails. It needs s.mu once the
// session's goroutines run.
func (s *session) use(store *Store) {
	s.unbind()
	s.unbind = contain.OnDone(store.failed, func() { s.cancel(context.Cause(store.failed)) })
	s.store = store
	s.readable.Store(store)
}

// openFeed has the feed go on from a revision. One that is open already is kept, unless it
// starts later.
func (s *session) openFeed(from int64) (err error) {
	if s.feed != nil && s.feed.from <= from {
		s.feed.from = from
		return nil
	}
	s.closeFeed()
	s.feed, err = openFeed(s.ctx, s.link, s.prefix, from, s.pacing.fragment)
	if err == nil {
		s.counts.watches.Store(1)
	}
	return err
}

func (s *session) closeFeed() {
	if s.feed != nil {
		s.feed.close()
		s.counts.watches.Store(0)
	}
}

// reach records the last revision that is in the store, and with the sink if that has the store.
func (s *session) reach() {
	s.applied.Store(s.last.upTo)
	s.meter.reached.Store(s.last.upTo)
}

func (s *session) prepare() (err error) {
	if s.state != absent {
		s.compactTo = s.store.Horizon()
	}
	s.start, err = s.checkHead(s.compactTo)
	if err != nil {
		return err
	}
	s.compactTo = s.start.compacted
	if s.prefix != "" {
		if err := s.checkProgress(); err != nil {
			return err
		}
	}
	if s.state == absent {
		err = s.startAfresh()
	} else {
		err = s.resume()
	}
	if err != nil {
		return err
	}
	s.use(s.store)
	s.reach()
	if err := s.checkSample(); err != nil {
		return err
	}
	return s.openFeed(s.from)
}

func (s *session) startAfresh() error {
	began := time.Now()
	store, err := buildStore(s.settings.Load().Dir, s.prefix, s.seed)
	if err != nil {
		return err
	}
	if err := store.Advance(s.start.rev); err != nil {
		return errors.Join(err, store.Close())
	}
	s.pacing.seedSpeed = seedSpeed(store.backend.Size(), time.Since(began))
	s.replica = replica{state: withheld, store: store, timeline: newTimeline(time.Now(), store), checks: checks{lastAt: time.Now()}, seededAt: began}
	s.last, err = store.markAt(store.Rev())
	s.raiseFloor(s.start.cluster, s.last.upTo)
	s.resumeSeeded()
	return err
}

// checkHead reads the head, and holds it against all that was known before.
func (s *session) checkHead(compacted int64) (head, error) {
	ctx, cancel := context.WithTimeout(s.ctx, headTimeout)
	defer cancel()
	known, least := s.floor.Load(), max(s.Floor(), s.applied.Load())
	asked := time.Now()
	at, err := readHead(ctx, s.link, s.prefix, compacted)
	switch {
	case err != nil:
		return at, err
	case known == nil:
		s.floor.Store(&floor{cluster: at.cluster})
	case at.cluster != known.cluster:
		return at, divergence{fmt.Errorf("%w: the cluster is now %x, and was %x", errDiverged, at.cluster, known.cluster), at}
	case at.rev < least:
		return at, divergence{fmt.Errorf("%w: it is at revision %d, and had reached %d", errDiverged, at.rev, least), at}
	}
	s.raiseFloor(at.cluster, at.rev)
	s.meter.note(reading{asked, at.rev})
	return at, nil
}

// A divergence is errDiverged with the head of the history that took over.
type divergence struct {
	error
	at head
}

func (d divergence) Unwrap() error { return d.error }

func (s *session) receive() error {
	if err := s.locked(s.settle); err != nil {
		return err
	}
	for {
		rev, events, err := s.feed.next()
		if errors.Is(err, errOvertaken) && s.overlap != passed && s.start.compacted <= s.last.upTo+1 {
			// Nothing may be missing yet. The next session sees whether it is.
			return errors.New("etcd has compacted the revision by which the mirror was to be checked")
		} else if err != nil {
			return err
		}
		if err := s.locked(func() error { return s.take(rev, events) }); err != nil {
			return err
		}
		if len(events) == 0 {
			s.progressed.Broadcast()
		}
	}
}

// take gives the store and the sink what the feed has brought. It needs s.mu.
func (s *session) take(rev int64, events []*mvccpb.Event) error {
	if s.overlap != passed {
		if old, err := s.verify(rev, events); err != nil {
			return err
		} else if old {
			return s.settle()
		}
	}
	if len(events) == 0 && (rev <= s.last.upTo || s.prefix == "") {
		return nil
	}
	changes, err := s.write(rev, events)
	if err != nil {
		return err
	}
	s.raiseFloor(s.start.cluster, rev)
	if s.expected != nil && s.state.withSink() {
		// The sink gets these revisions with the store, once that has passed the sample.
		s.withhold(nil)
	}
	if s.state.withSink() {
		s.served.mark = s.last
		if len(changes) > 0 {
			s.sink.Apply(changes)
		} else {
			s.sink.Advance(rev)
		}
	}
	if put := lastingPut(events); put != nil {
		s.link.SetKnownPut(put)
	}
	s.reach()
	s.pacing.stallLimit = minStall
	return errors.Join(s.settle(), s.store.commitIfDue())
}

func (s *session) write(rev int64, events []*mvccpb.Event) (changes []Change, err error) {
	if len(events) == 0 {
		err = s.store.Advance(rev)
	} else {
		changes, err = s.store.Apply(events)
	}
	if err == nil {
		err = s.checkSample()
	}
	if err != nil {
		return nil, err
	}
	s.last.upTo = rev
	if len(changes) > 0 {
		s.last.advance(rev, changes)
	}
	for _, c := range changes {
		s.timeline.Written += int64(rowOverhead + len(c.Row))
	}
	return changes, nil
}

// lastingPut returns a put that can be read at the revision of events, or nil. A nested
// transaction can put a key and then delete it.
func lastingPut(events []*mvccpb.Event) *mvccpb.KeyValue {
	for i, ev := range slices.Backward(events) {
		if ev.Type != mvccpb.Event_PUT {
			continue
		}
		if slices.ContainsFunc(events[i+1:], func(later *mvccpb.Event) bool { return bytes.Equal(later.Kv.Key, ev.Kv.Key) }) {
			return nil
		}
		return ev.Kv
	}
	return nil
}

func (s *session) locked(f func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return f()
}

// settle does whatever was waiting for the store to get this far.
func (s *session) settle() error {
	if !s.proven() {
		return nil
	}
	defer s.changed.Broadcast()
	if err := s.compact(); err != nil {
		return err
	}
	if s.last.upTo < s.start.rev || s.isLive() {
		return nil
	}
	return s.goLive()
}

// goLive is for a session that is proven, and has caught up. It needs s.mu.
func (s *session) goLive() error {
	if !s.state.withSink() {
		continues, err := s.continuesServed()
		if err != nil {
			return err
		}
		if !continues {
			s.replace(s.last.upTo)
		}
		s.publish(serving)
	}
	s.state = serving
	s.renewKnownPut()
	if !s.seededAt.IsZero() {
		s.log.Info("the mirror is ready", zap.Int64("revision", s.last.upTo),
			zap.Int64("compact_revision", s.store.Compacted()), zap.Duration("took", time.Since(s.seededAt)))
	}
	s.logged, s.seededAt = "", time.Time{}
	s.lastLive.link, s.lastLive.source = s.link, s.settings.Load().Source
	s.provenPrefix.Store(&s.prefix)
	s.live.Store(s)
	return nil
}

// renewKnownPut gives the upstream a put that compaction has not taken: the last one
// if its key is still there, and otherwise that of the first key, if there is any.
func (s *session) renewKnownPut() {
	first, end := keyspace.Prefix(s.prefix)
	for _, req := range []*pb.RangeRequest{{Key: s.last.key}, {Key: first, RangeEnd: end, Limit: 1}} {
		resp, err := s.store.Range(s.ctx, req)
		if err != nil {
			return
		}
		if len(resp.Kvs) > 0 {
			s.link.SetKnownPut(resp.Kvs[0])
			return
		}
	}
	s.link.SetKnownPut(nil)
}
