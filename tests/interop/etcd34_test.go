//go:build interop

package interop

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	// lastKey is written last, so that a replay knows where to stop.
	lastKey  = "last"
	password = "secret"
)

func TestMirrorOfEtcd34HasEtcdsHistory(t *testing.T) {
	compactions := []struct {
		name string
		pick func(history) int64
	}{
		{"no compaction", func(history) int64 { return 0 }},
		{"compaction at a transaction", func(h history) int64 { return h.txn }},
		// etcd 3.4 forgets a delete at the revision that it compacts to.
		{"compaction at a delete", func(h history) int64 { return h.earlierDelete }},
		{"compaction at the newest revision, a delete", func(h history) int64 { return h.finalDelete }},
	}
	// etcd gives a snapshot to root alone.
	for _, seeding := range []struct{ name, user string }{{"snapshot", "root"}, {"range", "reader"}} {
		for _, compaction := range compactions {
			t.Run(seeding.name+"/"+compaction.name, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				etcd := startEtcd34(t)
				rig.EnableAuth(t, etcd.Client(), password, readerUser)
				direct := rootClient(t, etcd.Addr)
				compacted := compaction.pick(writeHistory(ctx, t, direct))
				if compacted > 0 {
					_, err := direct.Compact(ctx, compacted, clientv3.WithCompactPhysical())
					require.NoError(t, err)
				}

				proxy := rig.StartProxy(t, rig.ProxyOptions{
					Endpoints: []string{etcd.Addr},
					Cluster:   fmt.Sprintf("username %s\npassword %s", seeding.user, password),
					Handler:   "reads mirror",
				})
				proxied := rootClient(t, proxy.Addr)
				commit(ctx, t, proxied, clientv3.OpPut("a", "after seeding"), clientv3.OpDelete("filler/00"))
				newest := commit(ctx, t, direct, clientv3.OpPut(lastKey, ""))

				for revision := int64(1); revision <= newest; revision++ {
					require.Equal(t, replay(ctx, t, direct, revision), replay(ctx, t, proxied, revision), "watch from %d", revision)
					require.Equal(t, listAt(ctx, t, direct, revision), listAt(ctx, t, proxied, revision), "range at %d", revision)
				}
				require.Equal(t, 1, strings.Count(proxy.Log(), `"seeding the mirror"`), "seedings")
				require.Equal(t, seeding.name == "range", strings.Contains(proxy.Log(), "seeding from a range"))
			})
		}
	}
}

func TestAPrefixMirrorRefusesAnEtcdWhoseProgressOvertakesEventsUnlessAProxyIsBetween(t *testing.T) {
	etcd := startEtcd34(t)
	direct := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "mirror_prefix /a/", NoWait: true})
	rig.Eventually(t, "the reason", func() bool {
		return strings.Contains(direct.Reason(), "needs etcd 3.4.31 or later")
	})
	upper := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	lower := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{upper.Addr}, Cluster: "mirror_prefix /a/"})
	rev := rig.Put(t, rig.Client(t, etcd.Addr), "/b/", "")
	rig.Eventually(t, "progress", func() bool { return lower.Metric("caddy_etcd_revision") == float64(rev) })
}

func TestWatchesAndLeasesWorkOnEtcd34AcrossItsRestart(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	etcd := startEtcd34(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	client := rig.Client(t, proxy.Addr)
	_, version := proxy.GetSite("/version")
	require.Contains(t, version, `"etcdserver":"3.4.`)

	watch := client.Watch(ctx, "leased", clientv3.WithCreatedNotify())
	require.True(t, (<-watch).Created)
	lease, err := client.Grant(ctx, 300)
	require.NoError(t, err)
	commit(ctx, t, client, clientv3.OpPut("leased", "x", clientv3.WithLease(lease.ID)))
	put := <-watch
	require.Len(t, put.Events, 1)
	require.Equal(t, int64(lease.ID), put.Events[0].Kv.Lease)

	etcd.Restart()
	etcd.WaitReady()
	unwatched := commit(ctx, t, etcd.Client(), clientv3.OpPut("unwatched", ""))
	rig.Eventually(t, "progress to pass a write made after the restart", func() bool {
		require.NoError(t, client.RequestProgress(ctx))
		progress := <-watch
		require.True(t, progress.IsProgressNotify(), "%+v", progress)
		return progress.Header.Revision == unwatched
	})

	renewed, err := client.KeepAliveOnce(ctx, lease.ID)
	require.NoError(t, err)
	require.Equal(t, int64(300), renewed.TTL)
	_, err = client.Revoke(ctx, lease.ID)
	require.NoError(t, err)
	deleted := <-watch
	require.Len(t, deleted.Events, 1)
	require.Equal(t, mvccpb.Event_DELETE, deleted.Events[0].Type)
	require.Equal(t, 1.0, etcd.Metric("etcd_debugging_mvcc_watcher_total"))
}

func startEtcd34(t *testing.T) *rig.Etcd {
	t.Helper()
	return rig.Cluster(t, 1, rig.EtcdOptions{
		Binary: program(t, "etcd-3.4"),
		Flags:  []string{"--bcrypt-cost=4", "--heartbeat-interval=10", "--election-timeout=100"},
	}).Members[0]
}

// readerUser may read every key.
var readerUser = rig.NewUser("reader", password, rig.Read(""))

func rootClient(t *testing.T, addr string) *clientv3.Client {
	t.Helper()
	return rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, Username: "root", Password: password})
}

// A history is the notable revisions that writeHistory made.
type history struct{ txn, earlierDelete, finalDelete int64 }

func writeHistory(ctx context.Context, t *testing.T, client *clientv3.Client) (h history) {
	t.Helper()
	// A range seeding needs several pages for these.
	var filler []clientv3.Op
	for i := range 100 {
		filler = append(filler, clientv3.OpPut(fmt.Sprintf("filler/%02d", i), "x"))
	}
	commit(ctx, t, client, filler...)
	lease, err := client.Grant(ctx, 300)
	require.NoError(t, err)
	commit(ctx, t, client, clientv3.OpPut("a", "1"), clientv3.OpPut("b", "1", clientv3.WithLease(lease.ID)))
	commit(ctx, t, client, clientv3.OpPut("a", "2"))
	// The keys are out of order, as a Range would not return them.
	h.txn = commit(ctx, t, client, clientv3.OpPut("z", "1"), clientv3.OpDelete("filler/99"), clientv3.OpPut("c", "1"))
	h.earlierDelete = commit(ctx, t, client, clientv3.OpDelete("a"))
	commit(ctx, t, client, clientv3.OpPut("a", "reborn"))
	commit(ctx, t, client, clientv3.OpPut("z", "2"))
	h.finalDelete = commit(ctx, t, client, clientv3.OpDelete("filler/5", clientv3.WithPrefix()))
	return h
}

// commit returns the revision that ops made.
func commit(ctx context.Context, t *testing.T, client *clientv3.Client, ops ...clientv3.Op) int64 {
	t.Helper()
	resp, err := client.Txn(ctx).Then(ops...).Commit()
	require.NoError(t, err)
	return resp.Header.Revision
}

// replay describes what a watch of all keys receives, up to lastKey or a compaction.
func replay(ctx context.Context, t *testing.T, client *clientv3.Client, from int64) (lines []string) {
	t.Helper()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for resp := range client.Watch(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(from), clientv3.WithPrevKV()) {
		if resp.CompactRevision != 0 {
			return append(lines, fmt.Sprint("compacted at ", resp.CompactRevision))
		}
		require.NoError(t, resp.Err())
		for _, event := range resp.Events {
			lines = append(lines, fmt.Sprintf("%v {%v} after {%v}", event.Type, event.Kv, event.PrevKv))
			if string(event.Kv.Key) == lastKey {
				return lines
			}
		}
	}
	t.Fatalf("the watch from %d ended after %q: %v", from, lines, ctx.Err())
	return nil
}

// listAt describes all keys at a revision.
func listAt(ctx context.Context, t *testing.T, client *clientv3.Client, revision int64) (lines []string) {
	t.Helper()
	resp, err := client.Get(ctx, "", clientv3.WithPrefix(), clientv3.WithRev(revision))
	if err != nil {
		require.ErrorIs(t, err, rpctypes.ErrCompacted)
		return []string{"compacted"}
	}
	for _, kv := range resp.Kvs {
		lines = append(lines, kv.String())
	}
	return lines
}
