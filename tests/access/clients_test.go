package access

import (
	"net/http"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestMemberListChangesOnlyClientURLs(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin := etcd.Client()
	rig.Must(t)(admin.MemberAddAsLearner(ctx, []string{"http://" + rig.Addr(t)}))
	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}}
	a, b := rig.Addr(t), rig.Addr(t)
	listed, members := options.AddSite(t, "advertise "+a+" https://"+b), options.AddSite(t, "advertise members")
	proxy := rig.StartProxy(t, options)

	for addr, urls := range map[string][]string{
		proxy.Addr: {"http://" + proxy.Addr},
		listed:     {"http://" + a, "https://" + b},
		members:    {"http://" + etcd.Addr},
	} {
		want, err := admin.MemberList(ctx)
		require.NoError(t, err)
		got, err := rig.Client(t, addr).MemberList(ctx)
		require.NoError(t, err)
		require.Len(t, got.Members, 2)
		for i, member := range want.Members {
			if !member.IsLearner {
				member.ClientURLs = urls
			}
			require.Equal(t, member.String(), got.Members[i].String())
		}
	}
	_, reply := fetch(t, http.MethodPost, proxy.Addr, "/v3/cluster/member/list", "{}")
	require.Contains(t, reply, `"clientURLs":["http://`+proxy.Addr+`"]`)
}

func TestAnAutoSyncingClientStaysOnTheProxy(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	proxy := startProxy(t, etcd.Addr, "", "")
	client := rig.ClientWith(t, clientv3.Config{Endpoints: []string{proxy.Addr}, AutoSyncInterval: 20 * time.Millisecond})
	rig.Eventually(t, "the client to sync", func() bool { return !slices.Equal(client.Endpoints(), []string{proxy.Addr}) })
	require.Equal(t, []string{"http://" + proxy.Addr}, client.Endpoints())
	watch := watching(t, client, "a")
	rig.Put(t, client, "a", "1")
	require.Equal(t, []string{"PUT a=1"}, events(t, watch, 1))
	require.EqualValues(t, 1, proxy.Metric("caddy_etcd_watches"))
}

func TestConcurrencyRecipesWork(t *testing.T) {
	t.Parallel()
	options := rig.ProxyOptions{Endpoints: []string{rig.StartQuickEtcd(t).Addr}}
	confined := options.AddSite(t, "namespace /ns/\nreads mirror")
	for _, addr := range []string{rig.StartProxy(t, options).Addr, confined} {
		requireRecipesWork(t, addr)
	}
}

// requireRecipesWork has clients count under a mutex and under an STM, and hand
// over an election. That takes KV, Watch and leases that agree with each other.
func requireRecipesWork(t *testing.T, addr string) {
	t.Helper()
	const workers, rounds = 3, 10
	ctx := rig.Bounded(t)
	var sessions []*concurrency.Session
	var group errgroup.Group
	for range workers {
		client := rig.Client(t, addr)
		session, err := concurrency.NewSession(client, concurrency.WithContext(ctx))
		require.NoError(t, err)
		sessions = append(sessions, session)
		mutex := concurrency.NewMutex(session, "mutex")
		round := func() error {
			if err := mutex.Lock(ctx); err != nil {
				return err
			}
			count, err := client.Get(ctx, "count/", clientv3.WithPrefix(), clientv3.WithCountOnly())
			if err != nil {
				return err
			}
			if _, err := client.Put(ctx, "count/"+strconv.FormatInt(count.Count, 10), ""); err != nil {
				return err
			}
			if err := mutex.Unlock(ctx); err != nil {
				return err
			}
			_, err = concurrency.NewSTM(client, func(s concurrency.STM) error {
				s.Put("tally", s.Get("tally")+"|")
				return nil
			}, concurrency.WithAbortContext(ctx))
			return err
		}
		group.Go(func() (err error) {
			for i := 0; i < rounds && err == nil; i++ {
				err = round()
			}
			return err
		})
	}
	require.NoError(t, group.Wait())
	client := sessions[2].Client()
	count, err := client.Get(ctx, "count/", clientv3.WithPrefix())
	require.NoError(t, err)
	require.Len(t, count.Kvs, workers*rounds)
	tally, err := client.Get(ctx, "tally")
	require.NoError(t, err)
	require.Len(t, tally.Kvs[0].Value, workers*rounds)

	require.NoError(t, concurrency.NewElection(sessions[0], "vote").Campaign(ctx, "first"))
	leaders := concurrency.NewElection(sessions[2], "vote").Observe(ctx)
	require.Equal(t, "first", string((<-leaders).Kvs[0].Value))
	group.Go(func() error { return concurrency.NewElection(sessions[1], "vote").Campaign(ctx, "second") })
	require.NoError(t, sessions[0].Close())
	require.NoError(t, group.Wait())
	require.Equal(t, "second", string((<-leaders).Kvs[0].Value))
}
