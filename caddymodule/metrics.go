package caddymodule

import (
	"errors"
	"maps"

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
	err := registry.Register(rpcs)
	if _, again := errors.AsType[prometheus.AlreadyRegisteredError](err); again {
		return nil
	}
	return errors.Join(err, registry.Register(discoveries), registry.Register(collector{}), registry.Register(member.Metrics{}))
}

// A collector reports each cluster, and the listener wrappers, as they are when scraped. It
// describes no series beforehand, as they come and go with their clusters.
type collector struct{}

func (collector) Describe(chan<- *prometheus.Desc) {}

func (collector) Collect(out chan<- prometheus.Metric) {
	r := report{out: out}
	for name, c := range runningClusters() {
		r.with("cluster", name).status(whileRunning(c.Status()))
		c.Meters.Collect(out)
	}
	r.listeners()
}

func (r report) status(s cluster.Status) {
	r.gauge("ready", "1 while the mirror is seeded and the cluster answers.", oneIf(s.Ready))
	r.gauge("revision", "The mirror's revision.", s.Revision)
	r.gauge("compact_revision", "The oldest revision that a watch can start from.", s.CompactRevision)
	r.gauge("upstream_compact_revision", "The oldest revision that can be read, as on etcd.", s.UpstreamCompactRevision)
	r.counter("mirror_checks_total", "Slices of the mirror that were compared with etcd.", s.MirrorChecks)
	r.counter("mirror_differences_total", "Those comparisons that found a difference.", s.MirrorDifferences)
	r.gauge("lag_revisions", "Revisions that etcd is known to have and the mirror lacks.", s.UpstreamRevision-s.Revision)
	r.gauge("watches", "Open watches.", s.Watches)
	r.gauge("watches_catching_up", "Watches that are being served from history.", s.CatchingUp)
	r.gauge("streams", "Open watch streams.", s.Streams)
	r.gauge("upstream_watches", "Watches that the proxy holds on etcd.", s.UpstreamWatches)
	r.gauge("members", "Members of the cluster.", int64(len(s.Members)))
	r.counter("watch_events_total", "Events queued, once for each watch.", s.Events)
	r.gauge("clients", "Clients that have an account.", s.Clients)
	r.counter("reseeds_total", "Times that the mirror was given up and seeded again.", s.Reseeds)
	r.gauge("leases", "Leases granted or renewed here within their TTL.", s.Leases)
	r.gauge("strict_leases", "Leases whose deadline this proxy keeps.", s.StrictLeases)
	r.gauge("lease_backlog", "Strict leases that are past their deadline and not yet dealt with.", s.LeaseBacklog)
	r.counter("leases_revoked_total", "Leases that strict mode has ended.", s.LeasesRevoked)
	r.counter("lease_takeovers_total", "Deadlines taken over from another proxy.", s.LeaseTakeovers)
	r.gauge("upstream_keepalive_streams", "Keep-alive streams open to etcd.", s.KeepAliveStreams)
	r.send(prometheus.GaugeValue, "lag_seconds", "The age of the oldest write that the mirror lacks.", s.LagSeconds)
	for reason, n := range s.Cancels {
		r.with("reason", reason).counter("watch_cancels_total", "Watches that ended or were refused.", n)
	}
	for reason, n := range s.Refusals {
		r.with("reason", reason).counter("refusals_total", "Calls and watches that limit or quota has refused.", n)
	}
	for _, role := range []string{"proxy", "learner", "voter"} {
		r.with("role", role).gauge("role", "1 for this node's role in the cluster.", oneIf(role == s.Role))
	}
}

// listeners reports on all listener wrappers together.
func (r report) listeners() {
	stats := h2.ReadStats()
	r.gauge("connections", "HTTP/2 connections that the etcd listener wrapper holds.", stats.Connections)
	r.gauge("detached_streams", "Streams on those that Caddy no longer counts as in flight.", stats.DetachedStreams)
	r.gauge("unread_request_bytes", "Bytes that have come on those, and that no handler has read.", stats.UnreadBytes)
	dropped := func(reason string, n int64) {
		r.with("reason", reason).counter("connections_dropped_total", "Connections that the wrapper has refused or closed.", n)
	}
	for reason, n := range stats.Dropped {
		dropped(reason.String(), n)
	}
	dropped("open_files", descriptors.ReadStats().Overflowed)
}

// A report sends series that share some labels to one scrape.
type report struct {
	out    chan<- prometheus.Metric
	labels prometheus.Labels
}

func (r report) with(label, value string) report {
	labels := prometheus.Labels{label: value}
	maps.Copy(labels, r.labels)
	return report{r.out, labels}
}

func (r report) gauge(name, help string, n int64) {
	r.send(prometheus.GaugeValue, name, help, float64(n))
}

func (r report) counter(name, help string, n int64) {
	r.send(prometheus.CounterValue, name, help, float64(n))
}

func (r report) send(kind prometheus.ValueType, name, help string, value float64) {
	r.out <- prometheus.MustNewConstMetric(prometheus.NewDesc(metricPrefix+name, help, nil, r.labels), kind, value)
}

func oneIf(b bool) int64 {
	if b {
		return 1
	}
	return 0
}
