//go:build interop

package interop

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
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
	const clients, ttl = 500, 10
	r := openRecipe(t, "load-balancer.md", "ETCD_MIRROR_PASSWORD="+password)
	trust := r.provideProxyCertificate()
	// The members advertise a dead address, so that a proxy has no way around its links.
	etcd := r.startEtcd(rig.EtcdOptions{Flags: []string{"--bcrypt-cost=10", "--advertise-client-urls=http://" + rig.Addr(t)}})
	rig.EnableAuth(t, etcd.Client(), password,
		rig.NewUser("mirror", password, rig.Read("")), rig.NewUser("app", password, rig.ReadWrite("/app/")))

	caddyfile, run := r.next("caddyfile"), r.next("sh")
	var proxies []*machine
	processes, links := map[*machine]*rig.Process{}, map[*machine][]*rig.Link{}
	for _, ip := range []string{"10.0.0.11", "10.0.0.12", "10.0.0.13"} {
		proxy := r.machine(ip)
		for i, member := range etcd.Members {
			link := rig.NewLink(t, member.Addr)
			r.addrs[fmt.Sprintf("10.0.0.%d:2379", i+1)], links[proxy] = link.Addr, append(links[proxy], link)
		}
		proxy.save("Caddyfile", caddyfile)
		proxies, processes[proxy] = append(proxies, proxy), proxy.start(run)
		proxy.awaitProxy()
	}
	balancer := r.machine("10.0.0.10")
	balancer.install("haproxy", installed(t, "haproxy/usr/sbin/haproxy"))
	balancer.save("haproxy.cfg", r.next("haproxy"))
	balancer.start(r.next("sh"))
	require.Contains(t, balancer.run("export ETCDCTL_USER=root:"+password+"\n"+r.next("sh")), "is healthy")

	ctx, cancel := context.WithTimeout(t.Context(), 6*time.Minute)
	defer cancel()
	writer := rig.ClientAs(t, etcd.Members[0].Addr, "root", password)
	first := rig.Put(t, writer, "/app/count", "0")
	watches := make([]clientv3.WatchChan, clients)
	for i := range watches {
		client := rig.ClientWith(t, clientv3.Config{
			Endpoints: []string{r.addr("10.0.0.10:2379")}, TLS: trust, Username: "app", Password: password, AutoSyncInterval: 30 * time.Second,
		})
		watches[i] = client.Watch(ctx, "/app/count", clientv3.WithRev(first))
		lease, err := client.Grant(ctx, ttl)
		require.NoError(t, err)
		rig.Put(t, client, fmt.Sprint("/app/held/", i), "", clientv3.WithLease(lease.ID))
		rig.Must(t)(client.KeepAlive(ctx, lease.ID))
	}
	stopWriting := keepWriting(ctx, t, writer, "/app/count")
	requireAllHeld := func(after string) {
		held, err := writer.Get(ctx, "/app/held/", clientv3.WithPrefix(), clientv3.WithCountOnly())
		require.NoError(t, err)
		require.EqualValues(t, clients, held.Count, "leases were lost in %s", after)
	}
	load := func(proxy *machine) int {
		watches, err := strconv.Atoi(strings.TrimSpace(proxy.run("caddy etcd status --json | jq .clusters.default.watches")))
		require.NoError(t, err)
		return watches
	}

	replace, restart, wait, even := r.next("sh"), r.next("sh"), r.next("sh"), r.next("sh")
	for _, proxy := range proxies {
		require.Positive(t, load(proxy), "the balancer gave %s no client", proxy.ip)
		copyFile(t, rig.Binary(t, "caddy"), filepath.Join(proxy.dir, "caddy.new"))
		proxy.run(replace)
		<-processes[proxy].Exited()
		upgraded := proxy.start(restart)
		proxy.run(wait)
		require.NotContains(t, upgraded.Log(), "seeding the mirror")
	}
	requireAllHeld("the upgrade")

	for _, link := range links[proxies[0]] {
		link.Cut()
	}
	rig.Eventually(t, "the others to have every watch", func() bool {
		time.Sleep(time.Second)
		return load(proxies[1])+load(proxies[2]) == clients
	})
	requireAllHeld("a proxy's loss of etcd")
	for _, link := range links[proxies[0]] {
		link.Heal()
	}
	proxies[0].run(wait)

	var evening sync.WaitGroup
	for _, proxy := range proxies {
		evening.Go(func() { proxy.run(even) })
	}
	evening.Wait()
	for _, proxy := range proxies {
		require.InDelta(t, clients/3, load(proxy), clients/15, proxy.ip)
	}
	requireAllHeld("evening the load")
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
}

// keepWriting puts a key five times a second. The only failure that it allows is Unavailable.
func keepWriting(calls context.Context, t *testing.T, client *clientv3.Client, key string) (stop func()) {
	writing, cancel := context.WithCancel(calls)
	var group errgroup.Group
	group.Go(func() error {
		for i, pace := 1, rate.NewLimiter(5, 1); pace.Wait(writing) == nil; i++ {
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
