package faults

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAConsumerResumesFromHistoryThatEtcdHasCompacted(t *testing.T) {
	t.Parallel()
	for name, cluster := range wholeAndPrefix {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartEtcd(t)
			direct := etcd.Client()
			k := startKeeper(t, etcd, cluster+"history 1h\nmirror_check 100ms\n")
			c, from := rig.Client(t, k.Addr), fill(t, direct, 1, 0)
			write(t, direct).stop()
			want := history(t, direct, from)
			compacted := writeOutside(t, direct, 3)
			rig.Compact(t, c, compacted)

			for restarted := range 2 {
				open(t.Context(), t, rig.Conn(t, k.Addr), wholePrefix(from)).read().requireEvents(want)
				_, err := c.Get(rig.Bounded(t), prefix, clientv3.WithPrefix(), clientv3.WithRev(compacted-1))
				require.ErrorIs(t, err, rpctypes.ErrCompacted)
				_, err = c.Get(rig.Bounded(t), prefix, clientv3.WithPrefix(), clientv3.WithRev(compacted))
				require.NoError(t, err)
				require.Contains(t, k.Run("status"), fmt.Sprintf("serves watches from revision 1, and etcd from %d", compacted))
				rig.Eventually(t, "a check", func() bool { return k.Metric("caddy_etcd_mirror_checks_total") > 1 })
				if restarted == 0 {
					require.NoError(t, k.Stop())
					require.False(t, k.start())
				}
			}

			k.Change(func(o *rig.ProxyOptions) { o.Cluster = cluster + "member_sync off\nhistory 1s" })
			awaitStatus(t, k.Proxy, "the history to age", func(s proxyStatus) bool { return s.CompactRevision == compacted })
			require.Equal(t, compacted, open(t.Context(), t, rig.Conn(t, k.Addr), wholePrefix(from)).read().requireCompacted().cancel.CompactRevision)
			require.Zero(t, statusOf(t, k.Proxy).Reseeds)
		})
	}
}

func TestHistoryIsBoundedByItsSize(t *testing.T) {
	t.Parallel()
	const size, puts = 10_000, 400
	proxy, _ := proxied(t, rig.ProxyOptions{Cluster: "history 1h\nmax_history_size 1MB"})
	c := rig.Client(t, proxy.Addr)
	last := fill(t, c, puts, size)
	require.Zero(t, statusOf(t, proxy).CompactRevision, "it never has less than etcd")
	rig.Compact(t, c, last)
	require.InDelta(t, 90, last-statusOf(t, proxy).CompactRevision, 10)
}

func TestALowerTierResumesFromTheUpperOnesHistory(t *testing.T) {
	t.Parallel()
	for name, cluster := range wholeAndPrefix {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartEtcd(t)
			direct := etcd.Client()
			// The last change under the prefix is older than any history.
			fill(t, direct, 1, 0)
			rig.Compact(t, direct, writeOutside(t, direct, 3))
			upper := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "history 1h"})
			link := rig.NewLink(t, upper.Addr)
			lower := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: cluster + "member_sync off\nhistory 1h"})
			f := follow(t, lower.Addr)
			sever(link)
			fill(t, direct, 10, 0)
			want := history(t, direct, f.from)
			rig.Compact(t, rig.Client(t, upper.Addr), want[len(want)-1].Rev)
			link.Heal()
			f.requireEvents(want)
			require.Zero(t, statusOf(t, lower).Reseeds)
		})
	}
}
