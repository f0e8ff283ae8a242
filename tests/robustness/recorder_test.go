package robustness

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/tests/v3/robustness/client"
	"go.etcd.io/etcd/tests/v3/robustness/identity"
	"go.etcd.io/etcd/tests/v3/robustness/model"
	"go.etcd.io/etcd/tests/v3/robustness/report"
	"go.etcd.io/etcd/tests/v3/robustness/traffic"
	"go.etcd.io/etcd/tests/v3/robustness/validate"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	requestsPerSecond = 300
	// stride is how many revisions show that traffic is flowing.
	stride = 120
	// patience bounds a whole recording, and separately its validation.
	patience = 3 * time.Minute
)

// A recorder sends etcd's own test traffic through two proxies, of which one
// answers reads from its mirror, and records what the clients see.
type recorder struct {
	t       *testing.T
	ctx     context.Context
	cluster *rig.EtcdCluster
	proxies []*rig.Proxy
	traffic traffic.Traffic
	clients *client.ClientSet

	// finish ends loops.
	finish chan struct{}
	loops  sync.WaitGroup
	// followers watch every key on each proxy, up to the revision sent on last.
	followers errgroup.Group
	last      chan int64
}

func record(t *testing.T, members int, load traffic.Traffic) *recorder {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	r := &recorder{
		t: t, ctx: ctx, traffic: load,
		// The write-ahead log is the record of what was persisted, so it is synced.
		cluster: rig.Cluster(t, members, rig.EtcdOptions{Fsync: true}),
		clients: client.NewSet(identity.NewIDProvider(), time.Now()),
		finish:  make(chan struct{}),
		last:    make(chan int64, 1),
	}
	for _, reads := range []string{"upstream", "mirror"} {
		r.proxies = append(r.proxies, rig.StartProxy(t, rig.ProxyOptions{
			Endpoints: r.cluster.Endpoints(),
			Handler:   "progress_interval 100ms\nreads " + reads,
		}))
	}
	t.Cleanup(func() {
		cancel()
		close(r.last)
		r.loops.Wait()
		_ = r.followers.Wait() // stop reports it, if the test gets that far.
		r.clients.Close()
	})
	r.start()
	return r
}

func (r *recorder) endpoints() []string { return []string{r.proxies[0].Addr, r.proxies[1].Addr} }

func (r *recorder) start() {
	r.t.Helper()
	endpoints, log := r.endpoints(), zap.NewNop()
	require.NoError(r.t, traffic.CheckEmptyDatabaseAtStart(r.ctx, log, endpoints, r.clients))
	r.followers.Go(func() error {
		return client.CollectClusterWatchEvents(r.ctx, client.CollectClusterWatchEventsParam{
			Lg: log, Endpoints: endpoints, MaxRevisionChan: r.last, ClientSet: r.clients,
		})
	})

	limiter := rate.NewLimiter(requestsPerSecond, requestsPerSecond/10)
	keys, objects := traffic.NewKeyStore(10, "key"), traffic.NewKubernetesStorage()
	writers := traffic.KeyValue{MemberClientCount: 4, ClusterClientCount: 1}
	require.NoError(r.t, traffic.SimulateKeyValueTraffic(r.ctx, &r.loops, &writers, endpoints, r.clients, r.traffic, traffic.RunTrafficLoopParam{
		QPSLimiter: limiter, IDs: r.clients.IdentityProvider(), LeaseIDStorage: identity.NewLeaseIDStorage(),
		NonUniqueRequestConcurrencyLimiter: traffic.NewConcurrencyLimiter(2),
		KeyStore:                           keys, Storage: objects, Finish: r.finish,
	}))
	watchers := traffic.Watch{MemberClientCount: 4, ClusterClientCount: 2, RevisionOffsetRange: traffic.Range{Min: -50, Max: 20}}
	require.NoError(r.t, traffic.SimulateWatchTraffic(r.ctx, &r.loops, &watchers, endpoints, r.clients, r.traffic, traffic.RunWatchLoopParam{
		Config: watchers, QPSLimiter: limiter, KeyStore: keys, Storage: objects, Finish: r.finish, Logger: log,
	}))
}

// compact keeps compacting through the first proxy. The second has to find out
// by itself.
func (r *recorder) compact() {
	r.t.Helper()
	often := traffic.Compaction{Period: 500 * time.Millisecond}
	require.NoError(r.t, traffic.SimulateCompactionTraffic(r.ctx, &r.loops, &often, r.endpoints()[:1], r.clients, r.traffic,
		traffic.RunCompactLoopParam{Period: often.Period, Finish: r.finish}))
}

// advance waits until each proxy has seen another stride of writes.
func (r *recorder) advance() {
	r.t.Helper()
	var from float64
	for _, p := range r.proxies {
		p.WaitReady()
		from = max(from, p.Metric("caddy_etcd_revision"))
	}
	for _, p := range r.proxies {
		rig.Eventually(r.t, "writes to reach the mirror", func() bool { return p.Metric("caddy_etcd_revision") >= from+stride })
	}
}

// A history is what clients saw, and what etcd persisted.
type history struct {
	reports   []report.ClientReport
	persisted []model.EtcdRequest
	config    validate.Config
}

// stop ends the traffic and the cluster.
func (r *recorder) stop() history {
	r.t.Helper()
	close(r.finish)
	r.loops.Wait()

	// The validator needs the last persisted request to be one that succeeded.
	c, err := r.clients.NewClient(r.endpoints())
	require.NoError(r.t, err)
	final, err := c.Put(r.ctx, "final", "true")
	require.NoError(r.t, err)
	r.last <- final.Header.Revision
	require.NoError(r.t, r.followers.Wait())
	reports := r.clients.Reports()

	var dirs []string
	for _, m := range r.cluster.Members {
		direct := m.Client()
		_, err := direct.Get(r.ctx, "final") // The member then has the whole log.
		require.NoError(r.t, err)
		dirs = append(dirs, m.DataDir)
	}
	for _, m := range r.cluster.Members {
		m.Kill()
	}
	persisted, err := report.PersistedRequests(zap.NewNop(), dirs)
	require.NoError(r.t, err)
	return history{reports, persisted, validate.Config{ExpectRevisionUnique: r.traffic.ExpectUniqueRevision()}}
}

func (h history) validate(t *testing.T) validate.RobustnessResult {
	t.Helper()
	log := zaptest.NewLogger(t, zaptest.Level(zap.WarnLevel))
	return validate.ValidateAndReturnVisualize(log, h.config, h.reports, h.persisted, patience)
}

// requireValid fails on a check that was skipped too, which the validator's own
// verdict takes for a pass.
func (h history) requireValid(t *testing.T) {
	t.Helper()
	result := h.validate(t)
	require.NoError(t, result.Error())
	require.Equal(t, validate.Success, result.Linearization.Status)
	require.Equal(t, validate.Success, result.Watch.Status)
	require.Equal(t, validate.Success, result.Serializable.Status)
}
