package robustness

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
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
	// prefix is the proxies' mirror_prefix, if any.
	prefix  string
	clients *client.ClientSet

	// finish ends loops.
	finish chan struct{}
	loops  sync.WaitGroup
	// followers watch all that each proxy mirrors, up to the revision in last once that is set.
	followers errgroup.Group
	last      atomic.Int64
}

func record(t *testing.T, members int, load traffic.Traffic, prefix string) *recorder {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	r := &recorder{
		t: t, ctx: ctx, traffic: load, prefix: prefix,
		// The write-ahead log is the record of what was persisted, so it is synced.
		cluster: rig.Cluster(t, members, rig.EtcdOptions{Fsync: true}),
		clients: client.NewSet(identity.NewIDProvider(), time.Now()),
		finish:  make(chan struct{}),
	}
	cluster := "mirror_keep\nmirror_check 200ms"
	if prefix != "" {
		cluster += "\nmirror_prefix " + prefix
	}
	for _, reads := range []string{"upstream", "mirror"} {
		r.proxies = append(r.proxies, rig.StartProxy(t, rig.ProxyOptions{
			Endpoints: r.cluster.Endpoints(),
			Cluster:   cluster,
			Handler:   "progress_interval 100ms\nreads " + reads,
		}))
	}
	t.Cleanup(func() {
		cancel()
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
	for _, endpoint := range endpoints {
		c := r.client(endpoint)
		r.followers.Go(func() error { return r.follow(c) })
	}
	if r.prefix != "" {
		for writer := range 4 {
			c := r.client(endpoints[writer%len(endpoints)])
			r.loops.Go(func() { r.writeOutside(c, writer) })
		}
	}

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

func (r *recorder) client(endpoints ...string) *client.RecordingClient {
	c, err := r.clients.NewClient(endpoints)
	require.NoError(r.t, err)
	return c
}

// follow watches all that is mirrored up to the last revision, and asks for progress whenever that is quiet.
func (r *recorder) follow(c *client.RecordingClient) error {
	ctx, cancel := context.WithCancel(r.ctx)
	defer c.Close()
	defer cancel()
	next := int64(2)
	watch := c.Watch(ctx, r.prefix, next, true, true, false)
	for last := r.last.Load(); last == 0 || next <= last; last = r.last.Load() {
		select {
		case <-ctx.Done():
			return fmt.Errorf("a follower has come to revision %d of %d", next-1, last)
		case <-time.After(100 * time.Millisecond):
			_ = c.RequestProgress(ctx) // The next may get through.
		case resp, open := <-watch:
			if len(resp.Events) > 0 {
				next = resp.Events[len(resp.Events)-1].Kv.ModRevision + 1
			} else if !open || resp.Canceled {
				next = max(next, resp.CompactRevision)
				watch = c.Watch(ctx, r.prefix, next, true, true, false)
			}
		}
	}
	return nil
}

// writeOutside makes most of the writes. Some are transactions across the prefix's edge.
func (r *recorder) writeOutside(c *client.RecordingClient, writer int) {
	defer c.Close()
	for i := 0; r.ctx.Err() == nil; i++ {
		select {
		case <-r.finish:
			return
		case <-time.After(10 * time.Millisecond):
		}
		value := func() string { return fmt.Sprint(r.clients.IdentityProvider().NewRequestID()) }
		ops := []clientv3.Op{clientv3.OpPut(fmt.Sprint("outside", writer), value())}
		if i%10 == 0 {
			ops = append(ops, clientv3.OpPut(fmt.Sprint(r.prefix, "-edge", writer), value()))
		}
		ctx, cancel := context.WithTimeout(r.ctx, traffic.RequestTimeout)
		if _, err := c.Txn(ctx).Then(ops...).Commit(); err != nil {
			time.Sleep(traffic.RequestTimeout) // Each failure makes the validator's search wider.
		}
		cancel()
	}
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
	final, err := r.client(r.endpoints()...).Put(r.ctx, r.prefix+"-final", "true")
	require.NoError(r.t, err)
	r.last.Store(final.Header.Revision)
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
