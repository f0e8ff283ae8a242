package cluster

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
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
