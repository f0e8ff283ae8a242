//go:build interop

package interop

import (
	"context"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestRecipeForALoadBalancer(t *testing.T) {
	r := openRecipe(t, "load-balancer.md", "ETCD_MIRROR_PASSWORD="+password)
	trust := r.provideProxyCertificate()
	rig.EnableAuth(t, r.startEtcd(rig.EtcdOptions{}).Client(), password,
		rig.NewUser("mirror", password, rig.Read("")), rig.NewUser("app", password, rig.ReadWrite("/app/")))

	caddyfile, run := r.next("caddyfile"), r.next("sh")
	proxies := map[*machine]*rig.Process{}
	for _, ip := range []string{"10.0.0.11", "10.0.0.12", "10.0.0.13"} {
		proxy := r.machine(ip)
		proxy.save("Caddyfile", caddyfile)
		proxies[proxy] = proxy.start(run)
		proxy.awaitProxy()
	}
	balancer := r.machine("10.0.0.10")
	balancer.install("haproxy", installed(t, "haproxy/usr/sbin/haproxy"))
	balancer.save("haproxy.cfg", r.next("haproxy"))
	balancer.start(r.next("sh"))
	require.Contains(t, balancer.run("export ETCDCTL_USER=root:"+password+"\n"+r.next("sh")), "is healthy")

	ctx := rig.Bounded(t)
	connect := func() *clientv3.Client {
		return rig.ClientWith(t, clientv3.Config{
			Endpoints: []string{r.addr("10.0.0.10:2379")}, TLS: trust, Username: "app", Password: password, AutoSyncInterval: time.Second,
		})
	}
	writer, holder := connect(), connect()
	first := rig.Put(t, writer, "/app/count", "0")
	watches := make([]clientv3.WatchChan, 12)
	for i := range watches {
		watches[i] = connect().Watch(ctx, "/app/count", clientv3.WithRev(first))
	}
	lease, err := holder.Grant(ctx, 5)
	require.NoError(t, err)
	rig.Put(t, holder, "/app/held", "", clientv3.WithLease(lease.ID))
	rig.Must(t)(holder.KeepAlive(ctx, lease.ID))
	stopWriting := keepWriting(t, writer, "/app/count")

	replace, restart, wait := r.next("sh"), r.next("sh"), r.next("sh")
	for proxy, old := range proxies {
		require.NotEqual(t, "0\n", proxy.run("caddy etcd status --json | jq .clusters.default.watches"), "the balancer gave %s no client", proxy.ip)
		copyFile(t, rig.Binary(t, "caddy"), filepath.Join(proxy.dir, "caddy.new"))
		proxy.run(replace)
		<-old.Exited()
		upgraded := proxy.start(restart)
		proxy.run(wait)
		require.NotContains(t, upgraded.Log(), "seeding the mirror")
	}
	stopWriting()

	// A key's version counts its puts, so it shows an event that is missed or repeated.
	last := rig.Put(t, writer, "/app/count", "last")
	for _, watch := range watches {
		for version, revision := int64(0), int64(0); revision < last; {
			resp, open := <-watch
			require.True(t, open)
			require.NoError(t, resp.Err())
			for _, event := range resp.Events {
				version++
				require.Equal(t, version, event.Kv.Version)
				revision = event.Kv.ModRevision
			}
		}
	}
	held, err := writer.Get(ctx, "/app/held")
	require.NoError(t, err)
	require.Len(t, held.Kvs, 1, "the lease was lost")
}

// keepWriting puts a key 50 times a second. The only failure that it allows is Unavailable.
func keepWriting(t *testing.T, client *clientv3.Client, key string) (stop func()) {
	calls := rig.Bounded(t)
	writing, cancel := context.WithCancel(calls)
	var group errgroup.Group
	group.Go(func() error {
		for i, pace := 1, rate.NewLimiter(50, 1); pace.Wait(writing) == nil; i++ {
			if _, err := client.Put(calls, key, strconv.Itoa(i)); err != nil && status.Code(err) != codes.Unavailable {
				return err
			}
		}
		return nil
	})
	return func() {
		cancel()
		require.NoError(t, group.Wait())
	}
}
