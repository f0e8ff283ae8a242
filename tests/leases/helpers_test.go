package leases

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	strict      = "leases strict\n"
	ownerPrefix = "/_etcd/leases/"
	// longTTL outlasts any test.
	longTTL = 600
	// margin is how long after its deadline a strict lease may last.
	margin = 2 * time.Second
)

func TestMain(m *testing.M) { rig.RunInTurn(m, 5) }

func startProxy(t *testing.T, cluster string, endpoints ...string) *rig.Proxy {
	t.Helper()
	return rig.StartProxy(t, rig.ProxyOptions{Endpoints: endpoints, Cluster: cluster})
}

// A status is the lease fields of GET /etcd/status.
type status struct {
	Leases    int64 `json:"leases"`
	Strict    int64 `json:"strict_leases"`
	Backlog   int64 `json:"lease_backlog"`
	Revoked   int64 `json:"leases_revoked"`
	Takeovers int64 `json:"lease_takeovers"`
	Streams   int64 `json:"upstream_keepalive_streams"`
}

func statusOf(t *testing.T, p *rig.Proxy) status {
	t.Helper()
	code, body := p.Get("/etcd/status")
	require.Equal(t, http.StatusOK, code, body)
	var all struct {
		Clusters map[string]status `json:"clusters"`
	}
	require.NoError(t, json.Unmarshal([]byte(body), &all))
	require.Contains(t, all.Clusters, "default")
	return all.Clusters["default"]
}

// A lease is one that a test has granted.
type lease struct {
	id  int64
	ttl time.Duration
	// The countdown began between asked and answered, which are the times of the
	// grant or of the last keep-alive.
	asked, answered time.Time
}

func grant(t *testing.T, c *clientv3.Client, seconds int64, keys ...string) *lease {
	t.Helper()
	asked := time.Now()
	resp, err := c.Grant(rig.Bounded(t), seconds)
	require.NoError(t, err)
	l := &lease{id: int64(resp.ID), ttl: time.Duration(resp.TTL) * time.Second, asked: asked, answered: time.Now()}
	for _, key := range keys {
		rig.Must(t)(c.Put(rig.Bounded(t), key, "held", clientv3.WithLease(resp.ID)))
	}
	return l
}

// grantMany returns the last of n leases.
func grantMany(t *testing.T, c *clientv3.Client, n int, seconds int64) *lease {
	t.Helper()
	var grants errgroup.Group
	grants.SetLimit(200)
	ctx := rig.Bounded(t)
	for range n - 1 {
		grants.Go(func() error { _, err := c.Grant(ctx, seconds); return err })
	}
	require.NoError(t, grants.Wait())
	return grant(t, c, seconds)
}

func (l *lease) earliest() time.Time { return l.asked.Add(l.ttl) }
func (l *lease) deadline() time.Time { return l.answered.Add(l.ttl) }

// requireOnTime checks the moment at which the lease's key went.
func (l *lease) requireOnTime(t *testing.T, ended time.Time) {
	t.Helper()
	t.Logf("lease %x ended %s after its deadline", l.id, ended.Sub(l.deadline()))
	require.WithinRange(t, ended, l.earliest(), l.deadline().Add(margin))
}

func ownerKey(id int64) string { return fmt.Sprintf("%s%016x", ownerPrefix, id) }

func exists(t *testing.T, c *clientv3.Client, key string) bool {
	t.Helper()
	resp, err := c.Get(rig.Bounded(t), key)
	require.NoError(t, err)
	return len(resp.Kvs) > 0
}

// An ending is the deletion of a key, timed as it is seen.
type ending struct {
	// at is set before seen is closed.
	at   time.Time
	seen chan struct{}
}

func watchEnd(t *testing.T, c *clientv3.Client, key string) *ending {
	e := &ending{seen: make(chan struct{})}
	events := c.Watch(t.Context(), key, clientv3.WithRev(1), clientv3.WithFilterPut())
	go func() {
		for resp := range events {
			if len(resp.Events) > 0 {
				e.at = time.Now()
				close(e.seen)
				return
			}
		}
	}()
	return e
}

func (e *ending) happened() bool {
	select {
	case <-e.seen:
		return true
	default:
		return false
	}
}

func (e *ending) wait(t *testing.T) time.Time {
	t.Helper()
	rig.Eventually(t, "a lease's key to go", e.happened)
	return e.at
}

type keepAlives = pb.Lease_LeaseKeepAliveClient

func openStream(ctx context.Context, t *testing.T, addr string) keepAlives {
	t.Helper()
	stream, err := pb.NewLeaseClient(rig.Conn(t, addr)).LeaseKeepAlive(ctx)
	require.NoError(t, err)
	return stream
}

func send(t *testing.T, stream keepAlives, id int64) {
	t.Helper()
	require.NoError(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: id}))
}

// expect takes the next reply, which must renew l in full.
func expect(t *testing.T, stream keepAlives, l *lease) {
	t.Helper()
	resp, err := stream.Recv()
	require.NoError(t, err)
	require.Equal(t, l.id, resp.ID)
	require.Equal(t, l.ttl, time.Duration(resp.TTL)*time.Second)
}

func renew(t *testing.T, stream keepAlives, l *lease) {
	t.Helper()
	l.asked = time.Now()
	send(t, stream, l.id)
	expect(t, stream, l)
	l.answered = time.Now()
}

// inBothModes runs test with the etcd block's lines for each mode.
func inBothModes(t *testing.T, test func(t *testing.T, mode string)) {
	t.Parallel()
	for name, mode := range map[string]string{"plain": "", "strict": strict} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, mode)
		})
	}
}
