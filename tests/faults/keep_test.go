package faults

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A keeper is a proxy with mirror_keep, which reaches etcd through a link.
type keeper struct {
	*rig.Proxy
	t    *testing.T
	link *rig.Link
	dir  string
}

func startKeeper(t *testing.T, etcd *rig.Etcd, cluster string) keeper {
	k := keeper{t: t, dir: t.TempDir()}
	k.Proxy, k.link = linkedWith(t, etcd, cluster+"mirror_keep\nmirror_dir "+k.dir)
	return k
}

// file returns the path of one of the only store's.
func (k keeper) file(name string) string {
	found, err := filepath.Glob(filepath.Join(k.dir, "*", name))
	require.NoError(k.t, err)
	require.Len(k.t, found, 1)
	return found[0]
}

func (k keeper) edit(name string, change func([]byte) []byte) {
	content, err := os.ReadFile(k.file(name))
	require.NoError(k.t, err)
	require.NoError(k.t, os.WriteFile(k.file(name), change(content), 0o600))
}

// start reports whether the proxy had to seed.
func (k keeper) start() (seeded bool) {
	before := strings.Count(k.Log(), "seeding the mirror")
	k.Restart()
	k.WaitReady()
	return strings.Count(k.Log(), "seeding the mirror") > before
}

var wholeAndPrefix = map[string]string{"all keys": "", "a prefix": onPrefix}

func TestAKeptMirrorFetchesOnlyWhatItMissed(t *testing.T) {
	t.Parallel()
	for name, cluster := range wholeAndPrefix {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartEtcd(t)
			direct := etcd.Client()
			for i := range 100 {
				rig.Put(t, direct, fmt.Sprint(prefix, "large/", i), strings.Repeat(rand.Text(), 2000))
			}
			k := startKeeper(t, etcd, cluster)
			from := fill(t, rig.Client(t, k.Addr), 1, 0)
			for _, meanwhile := range []func(){
				func() {},
				func() { fill(t, direct, 20, 0); writeOutside(t, direct, 5) },
				func() { rig.Compact(t, direct, from) },
			} {
				awaitRevision(t, k.Proxy, writeOutside(t, direct, 2))
				require.NoError(t, k.Stop())
				meanwhile()
				sent := etcd.Metric("etcd_network_client_grpc_sent_bytes_total")
				require.False(t, k.start())
				require.Less(t, etcd.Metric("etcd_network_client_grpc_sent_bytes_total")-sent, etcd.Metric("etcd_mvcc_db_total_size_in_bytes")/100)
				open(t.Context(), t, rig.Conn(t, k.Addr), wholePrefix(from)).read().requireAll(direct)
			}
			requireRelists(t, k.Proxy, direct)
		})
	}
}

func awaitRevision(t *testing.T, proxy *rig.Proxy, rev int64) {
	t.Helper()
	awaitStatus(t, proxy, "the mirror to catch up", func(s proxyStatus) bool { return s.Revision >= rev })
}

func TestAKeptMirrorThatIsInDoubtIsSeededAgain(t *testing.T) {
	t.Parallel()
	replacing := func(old, replacement string) func([]byte) []byte {
		return func(b []byte) []byte { return bytes.ReplaceAll(b, []byte(old), []byte(replacement)) }
	}
	// history gives a cluster as many revisions as any other, and the same last one.
	history := func(t *testing.T, etcd *rig.Etcd, value string) (snapshot string) {
		c := etcd.Client()
		snapshot = snapshotOf(t, c)
		for i := range 30 {
			rig.Put(t, c, fmt.Sprint(prefix, i), value)
		}
		rig.Put(t, c, prefix+"last", "")
		return snapshot
	}
	for name, mishap := range map[string]func(k keeper, etcd *rig.Etcd, snapshot string) *rig.Etcd{
		"truncated": func(k keeper, etcd *rig.Etcd, _ string) *rig.Etcd {
			k.edit("mirror.db", func(b []byte) []byte { return b[:len(b)/2] })
			return etcd
		},
		"a changed value": func(k keeper, etcd *rig.Etcd, _ string) *rig.Etcd {
			k.edit("mirror.db", replacing("original", "originaL"))
			return etcd
		},
		"another format": func(k keeper, etcd *rig.Etcd, _ string) *rig.Etcd {
			k.edit("kept.json", replacing(`"format":1`, `"format":2`))
			return etcd
		},
		"a changed manifest": func(k keeper, etcd *rig.Etcd, _ string) *rig.Etcd {
			k.edit("kept.json", replacing(`"revision":32`, `"revision":33`))
			return etcd
		},
		"killed after it was opened": func(k keeper, etcd *rig.Etcd, _ string) *rig.Etcd {
			require.False(k.t, k.start())
			k.Kill()
			return etcd
		},
		"compacted past it": func(k keeper, etcd *rig.Etcd, _ string) *rig.Etcd {
			rig.Compact(k.t, etcd.Client(), fill(k.t, etcd.Client(), 5, 0))
			return etcd
		},
		"a restore": func(k keeper, etcd *rig.Etcd, snapshot string) *rig.Etcd {
			restore(k.t, etcd, snapshot)
			history(k.t, etcd, "restored")
			return etcd
		},
		"another cluster": func(k keeper, _ *rig.Etcd, _ string) *rig.Etcd {
			other := rig.StartEtcd(k.t)
			history(k.t, other, "foreign")
			k.link.Retarget(other.Addr)
			return other
		},
	} {
		for keys, cluster := range wholeAndPrefix {
			t.Run(name+"/"+keys, func(t *testing.T) {
				t.Parallel()
				etcd := rig.StartEtcd(t)
				snapshot := history(t, etcd, "original")
				k := startKeeper(t, etcd, cluster)
				require.NoError(t, k.Stop())
				etcd = mishap(k, etcd, snapshot)
				require.True(t, k.start())
				requireRelists(t, k.Proxy, etcd.Client())
				k.file("mirror.db")
			})
		}
	}
}

func TestAProxyThatIsKilledAtAnyMomentServesNoWrongKey(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	k := startKeeper(t, etcd, "")
	write(t, direct)
	// The delays fall within a start, and within an exit.
	for i := range 8 {
		require.NoError(t, k.Stop())
		k.Process.Restart()
		time.Sleep(time.Duration(i) * 25 * time.Millisecond)
		k.Kill()
		k.start()
		var stopping sync.WaitGroup
		stopping.Go(func() { _ = k.Stop() }) // It fails if the kill comes first.
		time.Sleep(time.Duration(i) * time.Millisecond)
		k.Kill()
		stopping.Wait()
		k.start()
		requireRelists(t, k.Proxy, direct)
	}
}

func TestAKeptMirrorIsDroppedWithItsOption(t *testing.T) {
	t.Parallel()
	k := startKeeper(t, rig.StartEtcd(t), "")
	require.NoError(t, k.Stop())
	options := k.Options
	options.Cluster = strings.Replace(options.Cluster, "mirror_keep", "", 1)
	require.NoError(t, rig.StartProxy(t, options).Stop())
	left, err := os.ReadDir(k.dir)
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestProxiesThatShareADirectoryEachKeepAMirror(t *testing.T) {
	t.Parallel()
	first := startKeeper(t, rig.StartEtcd(t), "")
	second := first
	second.Proxy = rig.StartProxy(t, first.Options)
	require.NoError(t, first.Stop())
	require.NoError(t, second.Stop())
	require.False(t, first.start())
	require.False(t, second.start())
}

func TestALongBacklogDoesNotCostTheKeptHistory(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	k := startKeeper(t, etcd, "history 1h\n")
	rig.Compact(t, rig.Client(t, k.Addr), fill(t, direct, 20, 0))
	require.NoError(t, k.Stop())
	var writers errgroup.Group
	for range 100 {
		writers.Go(func() (err error) {
			for i := 0; i < 200 && err == nil; i++ {
				_, err = direct.Put(t.Context(), "/outside", "")
			}
			return err
		})
	}
	require.NoError(t, writers.Wait())
	require.False(t, k.start())
	require.Zero(t, statusOf(t, k.Proxy).CompactRevision)
}

func TestWithEtcdAwayARestartedProxyRoutesToTheLastKnownBackends(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	first, second, front := rig.Addr(t), rig.Addr(t), rig.Addr(t)
	rev := rig.Put(t, etcd.Client(), "/services/a", first)
	k := startKeeper(t, etcd, "")
	k.Change(func(o *rig.ProxyOptions) {
		o.Handler += "\nstale_reads 1h"
		o.Sites = siteSaying(first, "first") + siteSaying(second, "second") + routingSite(front)
	})
	require.False(t, statusOf(t, k.Proxy).Auth)
	sever(k.link)

	for range 2 {
		require.NoError(t, k.Stop())
		k.Restart()
		requireSays(t, front, "first")
		require.Contains(t, says(t, front+"/watch"), first)
		got, err := rig.Client(t, k.Addr).Get(rig.Bounded(t), "/services/a", clientv3.WithSerializable())
		require.NoError(t, err)
		require.Equal(t, rev, got.Kvs[0].ModRevision)
		require.NotZero(t, got.Header.ClusterId)
		require.False(t, k.Ready())
	}

	rev = rig.Put(t, etcd.Client(), "/services/a", second)
	k.link.Heal()
	open(t.Context(), t, rig.Conn(t, k.Addr), &pb.WatchCreateRequest{Key: []byte("/services/a"), StartRevision: rev}).read().reach(rev)
	rig.Eventually(t, "the new backend", func() bool { return says(t, front) == "second" })
	require.Zero(t, statusOf(t, k.Proxy).Reseeds)
}
