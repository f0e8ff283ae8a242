package cluster

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// LatencyBounds are the upper ends, in seconds, of the buckets of both histograms.
var LatencyBounds = []float64{.00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10}

// Meters are a cluster's histograms.
type Meters struct {
	// Calls is by method.
	Calls        *prometheus.HistogramVec
	WriteToEvent prometheus.Histogram
	stopwatch    *stopwatch
}

func newMeters(cluster string) Meters {
	options := func(name, help string) prometheus.HistogramOpts {
		return prometheus.HistogramOpts{Name: "caddy_etcd_" + name, Help: help, Buckets: LatencyBounds, ConstLabels: prometheus.Labels{"cluster": cluster}}
	}
	m := Meters{
		Calls: prometheus.NewHistogramVec(options("rpc_duration_seconds",
			"The time of calls that were admitted, apart from streams, Lock and Campaign."), []string{"method"}),
		WriteToEvent: prometheus.NewHistogram(options("write_to_event_seconds",
			"The time from a write's arrival at this proxy until its events are queued for every live watch.")),
	}
	m.stopwatch = &stopwatch{report: m.WriteToEvent}
	return m
}

// Wrote is told the revision in the reply to a write, and when that write arrived.
func (m Meters) Wrote(rev int64, began time.Time) { m.stopwatch.note(lap{rev: rev, began: began}) }

// Collect sends both histograms.
func (m Meters) Collect(out chan<- prometheus.Metric) {
	m.Calls.Collect(out)
	m.WriteToEvent.Collect(out)
}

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
