package mirror

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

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
