package watchproxy

import (
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// timedRevisions is how far a write's reply and its event may be apart, and still be matched.
const timedRevisions = 4096

// A stopwatch is the hub as the mirror's Sink, and times writes from their arrival at the proxy
// until their events are queued for every live watch. Only a write's reply tells its revision, and
// that may come before the event or after it, so whichever is second does the sum.
type stopwatch struct {
	mirror.Sink

	mu     sync.Mutex
	laps   [timedRevisions]lap
	report func(time.Duration)
}

type lap struct {
	rev           int64
	began, queued time.Time
}

// OnEventQueued says who is told the time from each write that is passed to Wrote to its events.
// f must be quick.
func (p *Proxy) OnEventQueued(f func(time.Duration)) {
	p.stopwatch.mu.Lock()
	defer p.stopwatch.mu.Unlock()
	p.stopwatch.report = f
}

// Wrote is told the revision in the reply to a write, and when that write arrived.
func (p *Proxy) Wrote(rev int64, began time.Time) { p.stopwatch.note(lap{rev: rev, began: began}) }

func (s *stopwatch) Apply(changes []mirror.Change) {
	s.Sink.Apply(changes)
	s.note(lap{rev: changes[0].Rev, queued: time.Now()})
}

func (s *stopwatch) note(half lap) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := &s.laps[uint64(half.rev)%timedRevisions]
	switch {
	case l.rev != half.rev:
		*l = half
		return
	case l.began.IsZero() && !half.began.IsZero():
		l.began = half.began
	case l.queued.IsZero() && !half.queued.IsZero():
		l.queued = half.queued
	default:
		return
	}
	// A write that changed nothing has the revision of an earlier one.
	if took := l.queued.Sub(l.began); took >= 0 && s.report != nil {
		s.report(took)
	}
}
