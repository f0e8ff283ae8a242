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

var errMoved = errors.New("moving to another member")

// A session is one watch on one member.
type session struct {
	*Mirror
	link   *upstream.Link
	feed   *feed
	ctx    context.Context
	cancel context.CancelCauseFunc
	// start is where etcd was when the session began.
	start head

	// mu keeps calls to the sink and writes to the store in one sequence.
	mu sync.Mutex
	// readable is the store, for those who do not hold mu.
	readable atomic.Pointer[Store]
	// unbind keeps the store's failure from ending the session.
	unbind func() bool
	// verified is whether the feed is known to continue the store.
	verified bool
	// expected is etcd's keys at its last compaction, until the store has got
	// there and been compared.
	expected *sample
	// compactTo is etcd's last compaction, which the store may be too far
	// behind to apply yet.
	compactTo int64
	// applied is the last revision that the sink has been given.
	applied atomic.Int64

	// waiting is the round that the next read of the head will answer.
	waiting atomic.Pointer[round]
	asked   wake.Bell
	// chase belongs to poll, and is nil unless the mirror is far behind.
	chase *chase
}

// follow runs one session, after seeding if there is no store.
func (m *Mirror) follow(ctx context.Context, link *upstream.Link) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer contain.OnDone(link.Context(), func() { cancel(errMoved) })()
	s := &session{Mirror: m, link: link, ctx: ctx, cancel: cancel, asked: wake.NewBell(), unbind: func() bool { return false }}
	s.waiting.Store(newRound())
	defer func() { s.unbind(); s.closeFeed() }()

	if err := s.prepare(); err != nil {
		cancel(err)
		return verdict(ctx, err)
	}
	tasks := []func() error{s.receive, s.poll, s.giveDiskBack}
	outcomes := make([]error, len(tasks))
	var running contain.Group
	for i, task := range tasks {
		running.Go(func() { outcomes[i] = contain.Do(task); cancel(outcomes[i]) })
	}
	running.Wait()
	err := verdict(ctx, append(outcomes, context.Cause(s.store.failed))...)
	m.setFault(err)
	m.live.Store(nil)
	m.changed.Broadcast()
	return err
}

// verdict is why a session ended. That is the first cause, unless one that
// condemns the store came just after: it would not be found a second time.
func verdict(ctx context.Context, outcomes ...error) error {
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
	if s.feed, err = openFeed(s.ctx, s.link, from, s.oversized); err == nil {
		s.watches.Store(1)
	}
	return err
}

func (s *session) closeFeed() {
	if s.feed != nil {
		s.feed.close()
		s.watches.Store(0)
	}
}

// reach records the last revision that is in the store, and with the sink if that has the store.
func (s *session) reach() {
	s.applied.Store(s.last.rev)
	s.meter.reached.Store(s.last.rev)
}

func (s *session) prepare() (err error) {
	if s.store != nil {
		s.compactTo = s.store.Compacted()
	}
	if s.start, err = s.checkHead(s.compactTo); err != nil {
		return err
	}
	s.compactTo = s.start.compacted
	if s.store == nil {
		s.seededAt = time.Now()
		if s.store, err = s.seed(); err != nil {
			return err
		}
		if s.last, err = s.store.markAt(s.store.Rev()); err != nil {
			return err
		}
		s.Observe(s.start.cluster, s.last.rev)
	} else if s.compactTo == s.last.rev || s.compactTo == s.last.rev+1 {
		// The feed can go on from here, but cannot repeat the last revision.
		if s.expected, err = sampleEtcd(s.ctx, s.link, s.compactTo, s.last.key); err != nil {
			return err
		}
	}
	s.use(s.store)
	s.reach()
	if err := s.checkSample(); err != nil {
		return err
	}

	from := resumeFrom(s.last.rev, max(s.compactTo, s.store.Compacted()))
	s.verified = from > s.last.rev
	return s.openFeed(from)
}

// resumeFrom is where a feed starts for a store that ends at last. It repeats that revision, to
// show that it is the same history. A compacted revision may have lost its deletes, and so proves
// nothing. It is not asked for, as etcd would serve the feed from history for a moment.
func resumeFrom(last, compacted int64) int64 {
	if last <= max(1, compacted) {
		return last + 1
	}
	return last
}

// checkSample must follow each write to the store, before the sink hears of it.
func (s *session) checkSample() error {
	expected := s.expected
	if expected == nil || expected.rev != s.store.Rev() {
		return nil
	}
	s.expected = nil
	err := expected.compare(s.store)
	if errors.Is(err, errDiverged) {
		return divergence{err, s.start}
	}
	return err
}

// checkHead reads the head, and holds it against all that was known before.
func (s *session) checkHead(compacted int64) (head, error) {
	ctx, cancel := context.WithTimeout(s.ctx, headTimeout)
	defer cancel()
	known, least := s.floor.Load(), max(s.Floor(), s.applied.Load())
	asked := time.Now()
	at, err := readHead(ctx, s.link, compacted)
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
	s.Observe(at.cluster, at.rev)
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
		events, err := s.feed.next()
		if err != nil {
			return err
		}
		err = s.locked(func() error {
			if !s.verified {
				changes, err := changesOf(events)
				if err != nil {
					return err
				}
				if s.verified = digest(changes) == s.last.digest; !s.verified {
					return divergence{fmt.Errorf("%w: revision %d has changed", errDiverged, s.last.rev), s.start}
				}
				return s.settle()
			}
			changes, err := s.store.Apply(events)
			if err != nil {
				return err
			}
			if err := s.checkSample(); err != nil {
				return err
			}
			s.last.advance(changes[0].Rev, changes)
			s.Observe(s.start.cluster, s.last.rev)
			if s.adopted {
				s.served = s.last
				s.sink.Apply(changes)
			}
			if put := lastingPut(events); put != nil {
				s.link.SetLandmark(put)
			}
			s.reach()
			s.stallLimit = minStall
			return errors.Join(s.settle(), s.store.commitIfDue())
		})
		if err != nil {
			return err
		}
	}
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
	if !s.verified {
		return nil
	}
	defer s.changed.Broadcast()
	if s.compactTo > s.store.Compacted() && s.compactTo <= s.last.rev {
		if s.adopted {
			s.sink.Compact(s.compactTo)
		}
		if err := s.store.Compact(s.compactTo); err != nil {
			return err
		}
		s.renewLandmark()
	}
	if s.last.rev < s.start.rev || s.live.Load() == s {
		return nil
	}
	if !s.adopted {
		if err := s.adopt(); err != nil {
			return err
		}
	}
	s.renewLandmark()
	s.logged = ""
	s.live.Store(s)
	return nil
}

// renewLandmark gives the upstream a put that compaction has not taken: the last one
// if its key is still there, and otherwise that of the first key.
func (s *session) renewLandmark() {
	first, end := keyspace.Prefix("")
	for _, req := range []*pb.RangeRequest{{Key: s.last.key}, {Key: first, RangeEnd: end, Limit: 1}} {
		if resp, _ := s.store.Range(s.ctx, req); len(resp.GetKvs()) > 0 {
			s.link.SetLandmark(resp.Kvs[0])
			return
		}
	}
}

// continuesServed reports whether nothing in the store contradicts what the sink was served.
func (s *session) continuesServed() (bool, error) {
	switch {
	case s.served.rev > max(1, s.store.Compacted()):
		held, err := s.store.markAt(s.served.rev)
		return held.digest == s.served.digest, err
	case s.servedKeys != nil:
		agrees, err := s.servedKeys.agrees(s.store)
		s.store.continues = agrees
		return agrees, err
	}
	return true, nil
}

// adopt hands the store to the sink.
func (s *session) adopt() error {
	continues, err := s.continuesServed()
	if err != nil {
		return err
	}
	if !continues {
		s.sink.Replace(s.last.rev)
	}
	s.served, s.servedKeys, s.adopted = s.last, nil, true
	s.sink.Adopt(s.store)
	s.log.Info("the mirror is ready", zap.Int64("revision", s.last.rev),
		zap.Int64("compact_revision", s.store.Compacted()), zap.Duration("took", time.Since(s.seededAt)))
	return nil
}
