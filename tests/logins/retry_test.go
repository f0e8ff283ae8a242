package logins

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func requireNextEvent(t *testing.T, events clientv3.WatchChan, revision int64) {
	t.Helper()
	for resp := range events {
		require.NoError(t, resp.Err())
		if len(resp.Events) > 0 {
			require.Equal(t, revision, resp.Events[0].Kv.ModRevision)
			return
		}
	}
	t.Fatal("the watch has ended")
}

func TestAWatchOutlastsALoginThatIsLimitedForAnothersGuesses(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), startEtcd(t)
	first := startProxy(t, etcd.Addr)
	limited := startNamed(t, etcd.Addr, "limit {\ncalls 1\n}\nlimit user:alice")
	balancer := rig.NewLink(t, first.Addr)
	events := rig.ClientAs(t, balancer.Addr, "alice", alicePassword).Watch(ctx, "alice/key", clientv3.WithCreatedNotify())
	require.True(t, (<-events).Created)

	guessing, stop := context.WithCancel(ctx)
	var guessers sync.WaitGroup
	conn := rig.Conn(t, limited.Addr)
	for range 20 {
		guessers.Go(func() {
			for guessing.Err() == nil {
				_, _ = logIn(guessing, conn, "root", "wrong")
			}
		})
	}
	rig.Eventually(t, "the address to be limited", func() bool { return limited.Metric("caddy_etcd_refusals_total") > 0 })
	balancer.Retarget(limited.Addr)
	balancer.Drop()
	time.Sleep(2 * time.Second)
	stop()
	guessers.Wait()
	requireNextEvent(t, events, rig.Put(t, rig.ClientAs(t, etcd.Addr, "root", rootPassword), "alice/key", ""))
}

func TestAWholeOutageIsNoStormOfLogins(t *testing.T) {
	t.Parallel()
	const span = 4 * time.Second
	ctx, etcd := rig.Bounded(t), startEtcd(t)
	proxy := startNamed(t, etcd.Addr, "shed_after 1s")
	events := rig.ClientAs(t, proxy.Addr, "alice", alicePassword).Watch(ctx, "alice/key", clientv3.WithCreatedNotify())
	require.True(t, (<-events).Created)
	logins := func() float64 { return proxy.Metric(`caddy_etcd_rpcs_total{method="Auth/Authenticate"}`) }

	before := logins()
	etcd.Kill()
	rig.Eventually(t, "the watcher to be shed, and to log in again", func() bool { return logins() > before })
	before, began := logins(), time.Now()
	time.Sleep(span)
	require.LessOrEqual(t, logins()-before, 2+2*time.Since(began).Seconds())
	etcd.Restart()
	requireNextEvent(t, events, rig.Put(t, rig.ClientAs(t, etcd.Addr, "root", rootPassword), "alice/key", ""))
}
