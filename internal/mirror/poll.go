package mirror

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	pollInterval = time.Second
	// minStall is how long the feed may be silent while etcd is ahead. The limit
	// doubles each time it is hit, in case etcd is just that slow.
	minStall = 5 * time.Second
)

// poll reads the head for barriers, and now and then unasked: that is how it
// learns of a compaction, of its own lag, and of a feed that has gone silent.
func (s *session) poll() error {
	compacted, received, heardAt := s.start.compacted, int64(0), time.Now()
	if err := s.weighSeeding(s.start.rev - s.applied.Load()); err != nil {
		return err
	}
	reportedAt, settledAt, nextRound := time.Now(), time.Now(), time.Now()
	for s.asked.Wait(s.ctx, s.untilNextPoll()) {
		time.Sleep(time.Until(nextRound))
		r := s.waiting.Swap(newRound())
		nextRound = time.Now().Add(r.spacing())
		r.at, r.err = s.checkHead(compacted)
		close(r.done)
		if errors.Is(r.err, errDiverged) || errors.Is(r.err, upstream.ErrCredential) {
			return r.err
		}
		if r.err != nil {
			// The feed outlasts an election, and the link ends with a dead member.
			heardAt = time.Now()
			continue
		}
		if r.at.rev > s.applied.Load() {
			s.wanted.Ring()
		}
		// History ages whether or not anything is written.
		if r.at.compacted > compacted || s.readable.Load().outlastsEtcd() && time.Since(settledAt) >= pollInterval/2 {
			compacted, settledAt = r.at.compacted, time.Now()
			if err := s.locked(func() error { s.compactTo = compacted; return s.settle() }); err != nil {
				return err
			}
		}
		if err := s.weighSeeding(r.at.rev - s.applied.Load()); err != nil {
			return err
		}
		if !s.isLive() && time.Since(reportedAt) >= pollInterval {
			reportedAt = time.Now()
			s.log.Info("replaying history", zap.Int64("revision", s.applied.Load()), zap.Int64("target", s.start.rev))
		}
		if n := s.feed.received.Load(); n != received || s.applied.Load() >= r.at.rev && s.isLive() {
			received, heardAt = n, time.Now()
		} else if silence := time.Since(heardAt); silence >= minStall {
			if err := s.locked(func() error { return s.stalled(silence) }); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *session) untilNextPoll() time.Duration {
	if s.replay != nil {
		return replayInterval
	}
	return pollInterval
}

func (s *session) stalled(silence time.Duration) error {
	if silence < s.pacing.stallLimit {
		return nil
	}
	s.pacing.stallLimit *= 2
	return fmt.Errorf("etcd is ahead, and its watch has been silent for %s", silence.Round(time.Second))
}

// A round is one linearizable read, shared by all who were waiting when it was
// sent.
type round struct {
	// at and err are set before done is closed.
	at   head
	err  error
	done chan struct{}
	// sharers counts those who wait for it.
	sharers atomic.Int32
}

// spacing returns how long after this round's start the next may start. A round costs etcd as
// much as several reads that come together, so busy callers are made to share more. A few
// callers never wait.
func (r *round) spacing() time.Duration {
	const few, each, most = 8, 200 * time.Microsecond, 4 * time.Millisecond
	if sharers := r.sharers.Load(); sharers >= few {
		return min(time.Duration(sharers)*each, most)
	}
	return 0
}

func newRound() *round { return &round{done: make(chan struct{})} }

var errInterrupted = errors.New("the mirror's watch was interrupted")

// Barrier returns the store once it holds every write and compaction that was
// complete before the call, and a raft term that shows every election before it.
// It fails at once if the mirror is not following.
func (m *Mirror) Barrier(ctx context.Context) (_ *Store, term uint64, _ error) {
	s := m.live.Load()
	if s == nil {
		return nil, 0, errors.Join(errInterrupted, m.Fault())
	}
	r := s.waiting.Load()
	r.sharers.Add(1)
	s.asked.Ring()
	select {
	case <-r.done:
	case <-s.ctx.Done():
		return nil, 0, errInterrupted
	case <-ctx.Done():
		return nil, 0, context.Cause(ctx)
	}
	if r.err != nil {
		return nil, 0, r.err
	}
	err := m.changed.Until(ctx, func() bool {
		return s.ctx.Err() != nil || s.applied.Load() >= r.at.rev && s.readable.Load().Horizon() >= r.at.compacted
	})
	if err == nil && s.ctx.Err() != nil {
		err = errInterrupted
	}
	return s.readable.Load(), r.at.term, err
}

// Sync is Barrier for a caller that reads nothing.
func (m *Mirror) Sync(ctx context.Context) error {
	_, _, err := m.Barrier(ctx)
	return err
}

// AwaitFit returns once the sink's store is fit for a new watch: it is of the prefix that is
// configured now, and not one that was kept and has yet to be compared with etcd.
func (m *Mirror) AwaitFit(ctx context.Context) error {
	return m.changed.Until(ctx, func() bool {
		proven := m.provenPrefix.Load()
		return proven != nil && *proven == m.settings.Load().Prefix
	})
}
