package member

import (
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"go.etcd.io/etcd/server/v3/etcdserver"
)

// etcd's metrics belong to the whole process, so those of mvcc include the mirror, and its gauges
// follow whichever store was opened last. sizeMetric alone is read from the member, because the
// alert on the quota needs it.
const sizeMetric = "etcd_mvcc_db_total_size_in_bytes"

// hosted is the members that run, the newest last.
var hosted struct {
	sync.Mutex
	servers []*etcdserver.EtcdServer
}

func newestServer() *etcdserver.EtcdServer {
	hosted.Lock()
	defer hosted.Unlock()
	if len(hosted.servers) == 0 {
		return nil
	}
	return hosted.servers[len(hosted.servers)-1]
}

// publishMetrics has Metrics collect for server, until withdraw is called.
func publishMetrics(server *etcdserver.EtcdServer) (withdraw func()) {
	hosted.Lock()
	defer hosted.Unlock()
	hosted.servers = append(hosted.servers, server)
	return func() {
		hosted.Lock()
		defer hosted.Unlock()
		hosted.servers = slices.DeleteFunc(hosted.servers, func(other *etcdserver.EtcdServer) bool { return other == server })
	}
}

// Metrics collects etcd's own metrics while a member runs in this process.
type Metrics struct{}

// Describe says nothing, as the metrics come and go with the member.
func (Metrics) Describe(chan<- *prometheus.Desc) {}

// Collect leaves out those of the Go runtime and the process, which Caddy has already.
func (Metrics) Collect(out chan<- prometheus.Metric) {
	server := newestServer()
	if server == nil {
		return
	}
	families, _ := prometheus.DefaultGatherer.Gather() // It gives all that it could gather.
	for _, family := range families {
		name := family.GetName()
		if !strings.HasPrefix(name, "etcd_") && !strings.HasPrefix(name, "grpc_server_") && !strings.HasPrefix(name, "os_fd_") {
			continue
		}
		if name == sizeMetric {
			family.Metric[0].Gauge.Value = new(float64(server.Backend().Size()))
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
