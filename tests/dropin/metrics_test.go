package dropin

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAHostedMembersMetricsIncludeTheMirrorApartFromItsSize(t *testing.T) {
	t.Parallel()
	member := rig.Addr(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: fmt.Sprintf("embedded {\nclient_url %s\n}", member), Handler: "reads mirror"})
	client := rig.Client(t, proxy.Addr)
	for i := range 50 {
		rig.Put(t, client, fmt.Sprint(i), strings.Repeat("v", 1000))
	}
	_, err := client.Delete(rig.Bounded(t), "0")
	require.NoError(t, err)
	_, err = client.Get(rig.Bounded(t), "", clientv3.WithPrefix())
	require.NoError(t, err)
	// This settles the member's size, and the mirror's file has other buckets and another one.
	_, err = client.Defragment(rig.Bounded(t), proxy.Addr)
	require.NoError(t, err)
	status, err := client.Status(rig.Bounded(t), proxy.Addr)
	require.NoError(t, err)
	require.NoError(t, proxy.Reconfigure(proxy.Options))

	_, page := get("http://"+member+"/metrics", nil)
	for name, want := range map[string]int64{
		"etcd_mvcc_put_total":                  2 * 50,
		"etcd_mvcc_delete_total":               2 * 1,
		"etcd_debugging_mvcc_keys_total":       2 * 49,
		"etcd_debugging_mvcc_current_revision": 52,
		"etcd_debugging_mvcc_watcher_total":    1,
		"etcd_server_has_leader":               1,
	} {
		sample := regexp.MustCompile(`(?m)^` + name + ` (.*)$`).FindStringSubmatch(page)
		require.NotNil(t, sample, name)
		got, err := strconv.ParseFloat(sample[1], 64)
		require.NoError(t, err)
		require.EqualValues(t, want, got, "the member's %s", name)
		require.EqualValues(t, want, proxy.Metric(name), "Caddy's %s", name)
	}
	require.EqualValues(t, status.DbSize, proxy.Metric("etcd_mvcc_db_total_size_in_bytes"))
}

func TestAProxyWithNoMemberShowsNoneOfEtcdsMetrics(t *testing.T) {
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: newCluster(t, 1).Endpoints()})
	_, page := proxy.Get("/metrics")
	require.Contains(t, page, "\ncaddy_etcd_ready")
	require.NotContains(t, page, "\netcd_")
}
