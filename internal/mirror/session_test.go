package mirror

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream/upstreamtest"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A journal is a Sink that writes down what it is told, and checks the order of revisions.
type journal struct {
	t       *testing.T
	mu      sync.Mutex
	rev     int64
	entries []string
}

func (j *journal) note(rev int64, format string, args ...any) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.rev, j.entries = max(rev, 0), append(j.entries, fmt.Sprintf(format, args...))
}

func (j *journal) Adopt(s *Store)    { j.note(s.Rev(), "adopt %d", s.Rev()) }
func (j *journal) Compact(rev int64) { j.note(j.reached(), "compact %d", rev) }
func (j *journal) Suspend(error)     { j.note(0, "suspend") }
func (j *journal) Replace(int64)     { j.note(0, "replace") }

func (j *journal) Advance(rev int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.rev = rev
}

func (j *journal) Apply(changes []Change) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.rev++
	assert.Equal(j.t, j.rev, changes[0].Rev)
}

func (j *journal) reached() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.rev
}

func (j *journal) await(entries ...string) {
	j.t.Helper()
	rig.Eventually(j.t, fmt.Sprint("the sink to be told ", entries), func() bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		return slices.Equal(j.entries, entries)
	})
}

func follow(t *testing.T, addr string, adjust ...func(*pacing)) (*Mirror, *journal) {
	j := &journal{t: t}
	m := New(upstreamtest.Connect(t, addr), zap.NewNop())
	m.Configure(Settings{Dir: t.TempDir()})
	r := newReplicator(m, j)
	for _, f := range adjust {
		f(&r.pacing)
	}
	var running sync.WaitGroup
	running.Go(func() { _ = r.run(t.Context()) })
	t.Cleanup(running.Wait)
	rig.Eventually(t, "the mirror to follow", func() bool { return m.Fault() == nil })
	return m, j
}

func write(t *testing.T, etcd *clientv3.Client, key string, times int) (rev int64) {
	for range times {
		resp, err := etcd.Put(t.Context(), key, "value")
		if assert.NoError(t, err) {
			rev = resp.Header.Revision
		}
	}
	return rev
}

func TestABarrierFollowsEveryEarlierWriteAcrossReconnects(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	link, direct := rig.NewLink(t, etcd.Addr), etcd.Client()
	m, j := follow(t, link.Addr)
	var writing sync.WaitGroup
	for writer := range 4 {
		writing.Go(func() {
			for round := range 30 {
				if writer == 0 && round%10 == 5 {
					link.Drop()
				}
				rev := write(t, direct, fmt.Sprint(writer), 1)
				store, _, err := m.Barrier(t.Context())
				for ; err != nil; store, _, err = m.Barrier(t.Context()) {
					time.Sleep(minRetry)
				}
				assert.GreaterOrEqual(t, store.Rev(), rev)
				assert.GreaterOrEqual(t, j.reached(), rev)
			}
		})
	}
	writing.Wait()
	j.await("adopt 1")
	require.EqualValues(t, 1, m.Stats().Watches)
}

func TestACompactionWaitsForTheFeedToReachIt(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	relay, direct := rig.NewRelay(t, etcd.Addr), etcd.Client()
	m, j := follow(t, relay.Addr)
	// etcd takes a moment to bring a new watch up to date, and a compaction before that cancels it.
	first := write(t, direct, "k", 1)
	rig.Eventually(t, "the feed to be open", func() bool { return j.reached() == first })
	release := relay.Hold(pb.Watch_Watch_FullMethodName)
	rev := write(t, direct, "k", 4)
	_, err := direct.Compact(t.Context(), rev)
	require.NoError(t, err)
	rig.Eventually(t, "the mirror to know that it lags", func() bool { return m.Floor() == rev })
	j.await("adopt 1")
	release()
	j.await("adopt 1", "compact 6")
}

func TestASilentFeedIsOpenedAgain(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	relay := rig.NewRelay(t, etcd.Addr)
	_, j := follow(t, relay.Addr)
	release := relay.Hold(pb.Watch_Watch_FullMethodName)
	rev := write(t, etcd.Client(), "k", 1)
	rig.Eventually(t, "a second watch", func() bool { return relay.Calls(pb.Watch_Watch_FullMethodName) > 1 })
	release()
	rig.Eventually(t, "the write to arrive", func() bool { return j.reached() == rev })
}

func TestAReplayThatGainsNothingGivesWayToASeeding(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	relay := rig.NewRelay(t, etcd.Addr)
	m, j := follow(t, relay.Addr, func(p *pacing) { p.minBacklog, p.stallLimit = 20, time.Hour })
	release := relay.Hold(pb.Watch_Watch_FullMethodName)
	write(t, etcd.Client(), "k", 20)
	j.await("adopt 1", "suspend")
	release()
	j.await("adopt 1", "suspend", "adopt 21")
	rev := write(t, etcd.Client(), "k", 1)
	rig.Eventually(t, "the next write to arrive", func() bool { return j.reached() == rev })
	require.EqualValues(t, 1, m.Stats().Reseeds)
}

func TestASeedingOutlivesACompactionThatPassesItsSnapshot(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	write(t, direct, "k", 1)
	relay := rig.NewRelay(t, etcd.Addr)
	// The feed's first reply holds up the download, by when etcd has its watcher.
	release := relay.Hold(pb.Watch_Watch_FullMethodName)
	var overtaking sync.WaitGroup
	overtaking.Go(func() {
		defer release()
		synced := func() bool {
			return etcd.Metric("etcd_debugging_mvcc_watcher_total") == 1 && etcd.Metric("etcd_debugging_mvcc_slow_watcher_total") == 0
		}
		if assert.Eventually(t, synced, time.Minute, 10*time.Millisecond) {
			_, err := direct.Compact(t.Context(), write(t, direct, "k", 5))
			assert.NoError(t, err)
		}
	})
	m, j := follow(t, relay.Addr)
	overtaking.Wait()
	j.await("adopt 2", "compact 7")
	require.Zero(t, m.Stats().Reseeds)
	require.Equal(t, 1, relay.Calls(pb.Maintenance_Snapshot_FullMethodName))
}

func TestAStoreIsKeptOnlyWhileItsHistoryGoesOn(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	link, direct := rig.NewLink(t, etcd.Addr), etcd.Client()
	write(t, direct, "k", 2)
	m, j := follow(t, link.Addr)

	link.Cut()
	link.Drop()
	_, err := direct.Compact(t.Context(), write(t, direct, "k", 5))
	require.NoError(t, err)
	link.Heal()
	j.await("adopt 3", "suspend", "adopt 8")

	// On an empty disk it has the same IDs, and gets further.
	link.Cut()
	etcd.Kill()
	etcd.DataDir = t.TempDir()
	etcd.Start()
	write(t, etcd.Client(), "other", 9)
	link.Drop()
	link.Heal()
	j.await("adopt 3", "suspend", "adopt 8", "replace", "suspend", "adopt 10")
	require.EqualValues(t, 2, m.Stats().Reseeds)
}
