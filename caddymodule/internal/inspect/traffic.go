package inspect

import (
	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// Traffic is what charts are made of. The difference of two readings is what happened between them.
type Traffic struct {
	// Calls, Refused and Events count since the start, and so do the histograms.
	Calls        int64     `json:"calls"`
	Refused      int64     `json:"refused"`
	Events       int64     `json:"events"`
	CallLatency  Histogram `json:"call_latency"`
	WriteToEvent Histogram `json:"write_to_event"`

	Clients      int64   `json:"clients"`
	Watches      int64   `json:"watches"`
	Streams      int64   `json:"streams"`
	Revision     int64   `json:"revision"`
	LagRevisions int64   `json:"lag_revisions"`
	LagSeconds   float64 `json:"lag_seconds"`
}

// A Histogram counts times. Counts[i] of all Count were at most Bounds[i] seconds.
type Histogram struct {
	Bounds []float64 `json:"bounds"`
	Counts []uint64  `json:"counts"`
	Count  uint64    `json:"count"`
}

// TrafficOf scans nothing.
func TrafficOf(c *cluster.Cluster) Traffic {
	copied, w, clients := c.Mirror.Stats(), c.Watches.Stats(), c.Clients.Totals()
	return Traffic{
		Calls: clients.Calls, Refused: clients.Refused.Sum(), Events: w.Events,
		CallLatency: sum(c.Meters.Calls), WriteToEvent: sum(c.Meters.WriteToEvent),
		Clients: clients.Accounts, Watches: w.Watches, Streams: w.Streams,
		Revision: w.Revision, LagRevisions: max(0, copied.Floor-w.Revision), LagSeconds: copied.Lag.Seconds(),
	}
}

// sum adds up histograms that have cluster.LatencyBounds.
func sum(histograms prometheus.Collector) Histogram {
	each := make(chan prometheus.Metric)
	contain.Go(func() {
		defer close(each)
		histograms.Collect(each)
	})
	h := Histogram{Bounds: cluster.LatencyBounds, Counts: make([]uint64, len(cluster.LatencyBounds))}
	for metric := range each {
		var m dto.Metric
		_ = metric.Write(&m) // A histogram's cannot fail.
		h.Count += m.Histogram.GetSampleCount()
		for i, bucket := range m.Histogram.GetBucket() {
			h.Counts[i] += bucket.GetCumulativeCount()
		}
	}
	return h
}
