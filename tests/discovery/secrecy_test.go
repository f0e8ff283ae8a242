package discovery

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestNoReaderOfTheStoreLearnsAToken(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	upper := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{store.Addr}})
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Cluster: "endpoints " + upper.Addr})
	token := d.Mint(3)
	register(t, d, token, 1)
	namedAfterIt := token + "-2=http://127.0.0.1:2"
	v2(t, http.StatusCreated, http.MethodPut, d.URL+"/"+token+"/2", form(namedAfterIt))
	v2(t, http.StatusBadRequest, http.MethodPut, d.URL+"/"+token+"/3", form(d.URL+"/"+token))
	require.NotContains(t, d.Log(), token)

	t.Log("neither the keys nor their history, through a read_only proxy of a second tier")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{upper.Addr}, Handler: "read_only", Site: "etcd_watch /all /"})
	reader := rig.Client(t, proxy.Addr)
	all := dump(t, reader)
	require.Len(t, all, 6)
	require.NotContains(t, fmt.Sprint(all), token)
	history := reader.Watch(rig.Bounded(t), "/_etcd/", clientv3.WithPrefix(), clientv3.WithRev(1))
	for seen := 0; seen < len(all); {
		resp := <-history
		require.NotEmpty(t, resp.Events, resp.Err())
		for _, event := range resp.Events {
			require.NotContains(t, string(event.Kv.Key)+string(event.Kv.Value), token)
			seen++
		}
	}

	t.Log("nor etcd_watch /")
	rig.Eventually(t, "a snapshot of all the keys", func() bool {
		_, snapshot := proxy.GetSite("/all")
		require.NotContains(t, snapshot, token)
		return strings.Count(snapshot, digest(token)) == len(all)
	})

	t.Log("what a reader does see is no token")
	hash := strings.TrimPrefix(digest(token), "sha256-")
	for _, guess := range []string{digest(token), hash, hash[:32]} {
		v2(t, http.StatusNotFound, http.MethodGet, d.URL+"/"+guess+"/_config/size", "")
	}

	t.Log("a copy of the keys is a backup")
	restored := startStore(t)
	direct := restored.Client()
	for key, value := range all {
		rig.Put(t, direct, key, value)
	}
	require.NoError(t, d.Reconfigure(rig.DiscoveryOptions{Cluster: "endpoints " + restored.Addr}))
	store.Kill()
	d.WaitRegistered(token, 2)
	require.ElementsMatch(t, []string{registration(1), namedAfterIt}, listV2(t, d, token))
}

func TestReleasedTokensMoveToTheirDigests(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	direct := store.Client()
	old := rig.StartDiscovery(t, rig.DiscoveryOptions{
		Cluster: "endpoints " + store.Addr, Handler: "max_size 255", Binary: rig.Binary(t, "released"), GoServer: true,
	})
	// It has more keys than one of etcd's transactions may list, and IDs that are not in order.
	large := old.Mint(255)
	for n := 254; n > 0; n-- {
		register(t, old, large, n)
	}
	v2(t, http.StatusBadRequest, http.MethodPut, old.URL+"/"+large+"/fff", form(large))
	before := v2(t, http.StatusOK, http.MethodGet, old.URL+"/"+large, "")
	rig.Put(t, direct, sizeKey(unknownToken), "3")

	t.Log("the sweeper moves a token that nobody asks for, and leaves one that was put by hand")
	upper := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{store.Addr}})
	current := rig.StartDiscovery(t, rig.DiscoveryOptions{Cluster: "endpoints " + upper.Addr})
	rig.Eventually(t, "the token to leave the keys", func() bool { return !strings.Contains(fmt.Sprint(dump(t, direct)), large) })
	require.Equal(t, before, v2(t, http.StatusOK, http.MethodGet, current.URL+"/"+large, ""))
	require.Contains(t, dump(t, direct), sizeKey(unknownToken))

	t.Log("an old instance beside it cannot give the last slot out as well")
	v2(t, http.StatusNotFound, http.MethodPut, old.URL+"/"+large+"/ff", form(registration(255)))
	register(t, current, large, 255)
	v2(t, http.StatusConflict, http.MethodPut, current.URL+"/"+large+"/100", form(registration(256)))

	t.Log("a token that the old instance mints meanwhile is moved when it is asked for")
	late := old.Mint(2)
	register(t, current, late, 1)
	require.NotContains(t, fmt.Sprint(dump(t, direct)), late)
	require.Equal(t, []string{registration(1)}, listV2(t, current, late))
}
