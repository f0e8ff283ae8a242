package caddymodule

import (
	"errors"

	"github.com/caddyserver/caddy/v2"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
	"github.com/caddyetcd/caddy-etcd/internal/descriptors"
	"github.com/caddyetcd/caddy-etcd/internal/h2"
)

const metricPrefix = "caddy_etcd_"

var rpcs = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: metricPrefix + "rpcs_total", Help: "Finished calls, over gRPC and JSON.",
}, []string{"cluster", "method", "code"})

func countRPCs(cluster string) func(string, codes.Code) {
	return func(method string, code codes.Code) { rpcs.WithLabelValues(cluster, method, code.String()).Inc() }
}

var discoveries = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: metricPrefix + "discovery_requests_total", Help: "Finished requests to etcd_discovery.",
}, []string{"cluster", "operation", "outcome"})

func countDiscoveries(cluster string) func(operation, outcome string) {
	return func(operation, outcome string) { discoveries.WithLabelValues(cluster, operation, outcome).Inc() }
}

// registerMetrics is called for every config, as each has a registry of its own.
func registerMetrics(ctx caddy.Context) error {
	registry := ctx.GetMetricsRegistry()
	err := registry.Register(statusCollector{})
	if _, again := errors.AsType[prometheus.AlreadyRegisteredError](err); again {
		return nil
	}
	return errors.Join(err, registry.Register(latencyCollector{}), registry.Register(listenerCollector{}),
		registry.Register(member.Metrics{}), registry.Register(rpcs), registry.Register(discoveries))
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(metricPrefix+name, help, append([]string{"cluster"}, labels...), nil)
}

func oneIf(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

var statusMetrics = []struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
	read func(cluster.Status) int64
}{
	{describe("ready", "1 while the mirror is seeded and the cluster answers."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return oneIf(s.Ready) }},
	{describe("revision", "The mirror's revision."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.Revision }},
	{describe("compact_revision", "The oldest revision that a watch can start from."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.CompactRevision }},
	{describe("upstream_compact_revision", "The oldest revision that can be read, as on etcd."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.UpstreamCompactRevision }},
	{describe("mirror_checks_total", "Slices of the mirror that were compared with etcd."), prometheus.CounterValue,
		func(s cluster.Status) int64 { return s.MirrorChecks }},
	{describe("mirror_differences_total", "Those comparisons that found a difference."), prometheus.CounterValue,
		func(s cluster.Status) int64 { return s.MirrorDifferences }},
	{describe("lag_revisions", "Revisions that etcd is known to have and the mirror lacks."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.UpstreamRevision - s.Revision }},
	{describe("watches", "Open watches."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.Watches }},
	{describe("watches_catching_up", "Watches that are being served from history."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.CatchingUp }},
	{describe("streams", "Open watch streams."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.Streams }},
	{describe("upstream_watches", "Watches that the proxy holds on etcd."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.UpstreamWatches }},
	{describe("members", "Members of the cluster."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return int64(len(s.Members)) }},
	{describe("watch_events_total", "Events queued, once for each watch."), prometheus.CounterValue,
		func(s cluster.Status) int64 { return s.Events }},
	{describe("clients", "Clients that have an account."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.Clients }},
	{describe("reseeds_total", "Times that the mirror was given up and seeded again."), prometheus.CounterValue,
		func(s cluster.Status) int64 { return s.Reseeds }},
	{describe("leases", "Leases granted or renewed here within their TTL."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.Leases }},
	{describe("strict_leases", "Leases whose deadline this proxy keeps."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.StrictLeases }},
	{describe("lease_backlog", "Strict leases that are past their deadline and not yet dealt with."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.LeaseBacklog }},
	{describe("leases_revoked_total", "Leases that strict mode has ended."), prometheus.CounterValue,
		func(s cluster.Status) int64 { return s.LeasesRevoked }},
	{describe("lease_takeovers_total", "Deadlines taken over from another proxy."), prometheus.CounterValue,
		func(s cluster.Status) int64 { return s.LeaseTakeovers }},
	{describe("upstream_keepalive_streams", "Keep-alive streams open to etcd."), prometheus.GaugeValue,
		func(s cluster.Status) int64 { return s.KeepAliveStreams }},
}

var (
	cancelsMetric  = describe("watch_cancels_total", "Watches that ended or were refused.", "reason")
	refusalsMetric = describe("refusals_total", "Calls and watches that limit or quota has refused.", "reason")
	lagMetric      = describe("lag_seconds", "The age of the oldest write that the mirror lacks.")
	roleMetric     = describe("role", "1 for this node's role in the cluster.", "role")
)

// A statusCollector reports each cluster's status as it is when scraped.
type statusCollector struct{}

func (statusCollector) Describe(out chan<- *prometheus.Desc) {
	for _, m := range statusMetrics {
		out <- m.desc
	}
	out <- cancelsMetric
	out <- refusalsMetric
	out <- lagMetric
	out <- roleMetric
}

func (statusCollector) Collect(out chan<- prometheus.Metric) {
	for name, c := range runningClusters() {
		status := whileRunning(c.Status())
		for _, m := range statusMetrics {
			out <- prometheus.MustNewConstMetric(m.desc, m.kind, float64(m.read(status)), name)
		}
		out <- prometheus.MustNewConstMetric(lagMetric, prometheus.GaugeValue, status.LagSeconds, name)
		for reason, n := range status.Cancels {
			out <- prometheus.MustNewConstMetric(cancelsMetric, prometheus.CounterValue, float64(n), name, reason)
		}
		for reason, n := range status.Refusals {
			out <- prometheus.MustNewConstMetric(refusalsMetric, prometheus.CounterValue, float64(n), name, reason)
		}
		for _, role := range []string{"proxy", "learner", "voter"} {
			out <- prometheus.MustNewConstMetric(roleMetric, prometheus.GaugeValue, float64(oneIf(role == status.Role)), name, role)
		}
	}
}

// A latencyCollector reports each cluster's histograms. It describes none beforehand, as they come
// and go with their clusters.
type latencyCollector struct{}

func (latencyCollector) Describe(chan<- *prometheus.Desc) {}

func (latencyCollector) Collect(out chan<- prometheus.Metric) {
	for _, c := range runningClusters() {
		c.Meters.Collect(out)
	}
}

var (
	connectionsMetric = prometheus.NewDesc(metricPrefix+"connections", "HTTP/2 connections that the etcd listener wrapper holds.", nil, nil)
	detachedMetric    = prometheus.NewDesc(metricPrefix+"detached_streams", "Streams on those that Caddy no longer counts as in flight.", nil, nil)
	unreadMetric      = prometheus.NewDesc(metricPrefix+"unread_request_bytes", "Bytes that have come on those, and that no handler has read.", nil, nil)
	droppedMetric     = prometheus.NewDesc(metricPrefix+"connections_dropped_total", "Connections that the wrapper has refused or closed.", []string{"reason"}, nil)
)

// A listenerCollector reports on all listener wrappers together.
type listenerCollector struct{}

func (c listenerCollector) Describe(out chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(c, out)
}

func (listenerCollector) Collect(out chan<- prometheus.Metric) {
	stats := h2.ReadStats()
	out <- prometheus.MustNewConstMetric(connectionsMetric, prometheus.GaugeValue, float64(stats.Connections))
	out <- prometheus.MustNewConstMetric(detachedMetric, prometheus.GaugeValue, float64(stats.DetachedStreams))
	out <- prometheus.MustNewConstMetric(unreadMetric, prometheus.GaugeValue, float64(stats.UnreadBytes))
	for reason, n := range stats.Dropped {
		out <- prometheus.MustNewConstMetric(droppedMetric, prometheus.CounterValue, float64(n), reason.String())
	}
	out <- prometheus.MustNewConstMetric(droppedMetric, prometheus.CounterValue, float64(descriptors.ReadStats().Overflowed), "open_files")
}
