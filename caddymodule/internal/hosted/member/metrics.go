package member

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// etcd's metrics are on Prometheus's default registry, and belong to the whole process. The
// gauges that describe a store follow whichever was opened last, which is usually the mirror.
// So the default gatherer, from which a member serves its /metrics, is replaced by one that
// reads those gauges from the member.

const (
	// keysPerRead bounds how long counting keys holds the member's index.
	keysPerRead = 2000
	// countPause is how many times the duration of a count passes before the next.
	countPause = 100
)

// hosted is the members that run, the newest last.
var hosted struct {
	sync.Mutex
	gauges []*storeGauges
}

var correctDefaultGatherer = sync.OnceFunc(func() {
	registry := prometheus.DefaultGatherer
	prometheus.DefaultGatherer = prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		families, err := registry.Gather()
		if g := newestGauges(); g != nil {
			values := g.read()
			for _, family := range families {
				if value, ok := values[family.GetName()]; ok {
					family.Metric[0].Gauge.Value = &value
				}
			}
		}
		return families, err
	})
})

func newestGauges() *storeGauges {
	hosted.Lock()
	defer hosted.Unlock()
	if len(hosted.gauges) == 0 {
		return nil
	}
	return hosted.gauges[len(hosted.gauges)-1]
}

// publishMetrics makes server the one that the gauges describe, until withdraw is called.
func publishMetrics(server *etcdserver.EtcdServer) (withdraw func()) {
	g := &storeGauges{server: server}
	hosted.Lock()
	defer hosted.Unlock()
	hosted.gauges = append(hosted.gauges, g)
	return func() {
		hosted.Lock()
		defer hosted.Unlock()
		hosted.gauges = slices.DeleteFunc(hosted.gauges, func(other *storeGauges) bool { return other == g })
	}
}

// storeGauges reads a member's store.
type storeGauges struct {
	server *etcdserver.EtcdServer

	mu        sync.Mutex
	keys      int
	nextCount time.Time
}

func (g *storeGauges) read() map[string]float64 {
	kv, backend := g.server.KV(), g.server.Backend()
	return map[string]float64{
		"etcd_mvcc_db_total_size_in_bytes":        float64(backend.Size()),
		"etcd_mvcc_db_total_size_in_use_in_bytes": float64(backend.SizeInUse()),
		"etcd_mvcc_db_open_read_transactions":     float64(backend.OpenReadTxN()),
		"etcd_debugging_mvcc_current_revision":    float64(kv.Rev()),
		"etcd_debugging_mvcc_compact_revision":    float64(kv.FirstRev()),
		"etcd_debugging_mvcc_keys_total":          float64(g.countKeys(mirror.Uncounted{KV: kv})),
	}
}

// countKeys spends at most a hundredth of the time counting, and otherwise gives the last count.
func (g *storeGauges) countKeys(kv mvcc.KV) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	start := time.Now()
	if start.Before(g.nextCount) {
		return g.keys
	}
	g.keys = 0
	for from := []byte{0}; ; {
		tx := kv.Read(mvcc.SharedBufReadTxMode, traceutil.TODO())
		// Reading the index at the newest revision cannot fail.
		page, _ := tx.Range(context.Background(), from, []byte{}, mvcc.RangeOptions{Limit: keysPerRead, FastKeysOnly: true})
		tx.End()
		if g.keys += len(page.KVs); len(page.KVs) < keysPerRead {
			break
		}
		from = append(slices.Clone(page.KVs[keysPerRead-1].Key), 0)
	}
	g.nextCount = time.Now().Add(countPause * time.Since(start))
	return g.keys
}

// Metrics collects etcd's own metrics while a member runs in this process.
type Metrics struct{}

// Describe says nothing, as the metrics come and go with the member.
func (Metrics) Describe(chan<- *prometheus.Desc) {}

// Collect leaves out those of the Go runtime and the process, which Caddy has already.
func (Metrics) Collect(out chan<- prometheus.Metric) {
	if newestGauges() == nil {
		return
	}
	families, _ := prometheus.DefaultGatherer.Gather() // It gives all that it could gather.
	for _, family := range families {
		name := family.GetName()
		if !strings.HasPrefix(name, "etcd_") && !strings.HasPrefix(name, "grpc_server_") && !strings.HasPrefix(name, "os_fd_") {
			continue
		}
		desc := prometheus.NewDesc(name, family.GetHelp(), nil, nil)
		for _, metric := range family.Metric {
			out <- gathered{desc, metric}
		}
	}
}

// A gathered is a sample of one registry, on its way into another.
type gathered struct {
	desc   *prometheus.Desc
	sample *dto.Metric
}

func (g gathered) Desc() *prometheus.Desc { return g.desc }

func (g gathered) Write(to *dto.Metric) error {
	s := g.sample
	to.Label, to.Gauge, to.Counter, to.Histogram, to.Summary, to.Untyped = s.Label, s.Gauge, s.Counter, s.Histogram, s.Summary, s.Untyped
	return nil
}
