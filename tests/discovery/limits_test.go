package discovery

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestLimits(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	token := startOn(t, store, "").Mint(3)
	refused := func(t *testing.T, d *rig.Discovery, path, option string) {
		resp := open(t, http.MethodGet, d.URL+path, "", "")
		require.Contains(t, resp.text(t, http.StatusTooManyRequests), option)
		require.NotEmpty(t, resp.header.Get("Retry-After"))
	}

	t.Run("max_tokens", func(t *testing.T) {
		d := startOn(t, store, "max_tokens 2")
		d.Mint(1)
		refused(t, d, "/new", "max_tokens (2)")
		require.Equal(t, 1.0, requests(d, "mint", "limited"))
		register(t, d, token, 1)
	})
	t.Run("max_size", func(t *testing.T) {
		d := startOn(t, store, "max_size 2")
		require.Contains(t, open(t, http.MethodGet, d.URL+"/new?size=3", "", "").text(t, http.StatusBadRequest), "from 1 to 2")
		d.Mint(2)
	})
	t.Run("max_tokens_per_minute", func(t *testing.T) {
		d := startOn(t, store, "max_tokens_per_minute 1")
		d.Mint(1)
		refused(t, d, "/new", "max_tokens_per_minute (1)")
		register(t, d, token, 2)
	})
	t.Run("max_requests_per_minute", func(t *testing.T) {
		d := startOn(t, store, "max_requests_per_minute 1")
		listV2(t, d, token)
		refused(t, d, "/"+token, "max_requests_per_minute (1)")
		_, err := pb.NewKVClient(rig.Conn(t, d.Addr)).Range(rig.Bounded(t), &pb.RangeRequest{Key: []byte(sizeKey(token))})
		require.Equal(t, codes.ResourceExhausted, status.Code(err))
		d.WaitReady()
	})
	t.Run("waits from one address", func(t *testing.T) {
		d := startOn(t, store, "")
		wait := "/" + token + "?wait=true"
		t.Run("held", func(t *testing.T) {
			for range 500 {
				require.Equal(t, http.StatusOK, open(t, http.MethodGet, d.URL+wait, "", "").status)
			}
			refused(t, d, wait, "at most 500 requests may wait")
		})
		rig.Eventually(t, "the waits to end", func() bool { return requests(d, "wait", "ended") == 500 })
		require.Equal(t, http.StatusOK, open(t, http.MethodGet, d.URL+wait, "", "").status)
	})
}

func TestAnExpiredTokenEndsItsWaitsAndIsErased(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	d := startOn(t, store, "token_ttl 5s\nmax_tokens 1")
	client := rig.Client(t, d.Addr)
	token := d.Mint(3)
	register(t, d, token, 1)
	watch := watchMembers(t, client, token)
	pending := open(t, http.MethodGet, d.URL+"/"+token+"?wait=true", "", "")

	require.Empty(t, pending.text(t, http.StatusOK), "etcd asks again after an empty body")
	ended := <-watch
	require.ErrorContains(t, ended.Err(), "has expired")
	require.Equal(t, 100, v2(t, http.StatusNotFound, http.MethodGet, d.URL+"/"+token, "").ErrorCode)
	size, err := client.Get(rig.Bounded(t), sizeKey(token))
	require.NoError(t, err)
	require.Empty(t, size.Kvs)
	direct := store.Client()
	rig.Eventually(t, "the token to be erased", func() bool { return len(dump(t, direct)) == 0 })
	d.Mint(3)
}

func TestLeaderChangesDoNotPostponeExpiry(t *testing.T) {
	t.Parallel()
	cluster := rig.Cluster(t, 2, rig.EtcdOptions{})
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Cluster: "endpoints " + strings.Join(cluster.Endpoints(), " "), Handler: "token_ttl 3s"})
	ctx, clients := rig.Bounded(t), []*clientv3.Client{cluster.Members[0].Client(), cluster.Members[1].Client()}
	token, moves := d.Mint(3), 0
	rig.Eventually(t, "the token to expire while the leader keeps moving", func() bool {
		for i, client := range clients {
			if follower, err := clients[1-i].Status(ctx, cluster.Members[1-i].Addr); err == nil {
				if _, err := client.MoveLeader(ctx, follower.Header.MemberId); err == nil {
					moves++
				}
			}
		}
		status, _ := d.Request(http.MethodGet, "/"+token, "")
		return status == http.StatusNotFound
	})
	require.Positive(t, moves)
}
