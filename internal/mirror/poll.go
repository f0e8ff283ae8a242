package mirror

import (
	"errors"
	"fmt"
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
