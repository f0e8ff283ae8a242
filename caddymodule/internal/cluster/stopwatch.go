package cluster

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// timedRevisions is how far a write's reply and its event may be apart, and still be matched.
const timedRevisions = 4096

// A stopwatch times writes from their arrival at the proxy until their events are queued for every
// live watch. Only a write's reply tells its revision, and that may come before the event or after
// it, so whichever is second does the sum.
type stopwatch struct {
	report prometheus.Observer

	mu   sync.Mutex
	laps [timedRevisions]lap
}

type lap struct {
	rev           int64
	began, queued time.Time
}

// A timedSink tells a stopwatch when each revision's events are queued.
type timedSink struct {
	mirror.Sink
	stopwatch *stopwatch
}

func (s timedSink) Apply(changes []mirror.Change) {
	s.Sink.Apply(changes)
	s.stopwatch.note(lap{rev: changes[0].Rev, queued: time.Now()})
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
	if took := l.queued.Sub(l.began); took >= 0 {
		s.report.Observe(took.Seconds())
	}
}
