package faults

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// linked starts a proxy that reaches etcd only through a link.
func linked(t *testing.T, etcd *rig.Etcd) (*rig.Proxy, *rig.Link) {
	t.Helper()
	return linkedWith(t, etcd, "")
}

// linkedWith is linked with more lines for the etcd block.
func linkedWith(t *testing.T, etcd *rig.Etcd, cluster string) (*rig.Proxy, *rig.Link) {
	t.Helper()
	link := rig.NewLink(t, etcd.Addr)
	return rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: "member_sync off\n" + cluster, Handler: "reads mirror"}), link
}

// sever keeps all that happens from now on from the proxy, until Heal.
func sever(link *rig.Link) {
	link.Cut()
	link.Drop()
}

// requireRelists requires that a list through the proxy is etcd's, and that a
// watch from that list gets every later write.
func requireRelists(t *testing.T, proxy *rig.Proxy, etcd *clientv3.Client) {
	t.Helper()
	proxy.WaitReady()
	got, err := rig.Client(t, proxy.Addr).Get(rig.Bounded(t), prefix, clientv3.WithPrefix())
	require.NoError(t, err)
	want, err := etcd.Get(rig.Bounded(t), prefix, clientv3.WithPrefix(), clientv3.WithRev(got.Header.Revision))
	require.NoError(t, err)
	require.Len(t, got.Kvs, len(want.Kvs))
	for i, kv := range want.Kvs {
		require.Equal(t, kv.String(), got.Kvs[i].String())
	}
	resumed, fresh := open(t.Context(), t, rig.Conn(t, proxy.Addr), wholePrefix(got.Header.Revision+1)).read(), follow(t, proxy.Addr)
	write(t, etcd).stop()
	resumed.requireAll(etcd)
	fresh.requireAll(etcd)
}

func TestCompactionPastTheMirrorCancelsItsWatches(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	proxy, link := linked(t, etcd)
	f := follow(t, proxy.Addr)
	w := write(t, direct)

	sever(link)
	w.advance()
	want := history(t, direct, f.from)
	compacted := want[len(want)-1].Rev
	rig.Compact(t, direct, compacted)
	link.Heal()

	ended := f.requireCompacted()
	require.Equal(t, compacted, ended.cancel.CompactRevision)
	ended.requireStartOf(t, want)
	requireRelists(t, proxy, direct)
	require.EqualValues(t, 1, statusOf(t, proxy).Reseeds)
}

func TestCompactionUpToTheMirrorCostsNothing(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	proxy, link := linked(t, etcd)
	f := follow(t, proxy.Addr)
	write(t, direct).stop()

	put, remove := clientv3.OpPut(prefix+"end", "last"), clientv3.OpDelete(prefix+"end")
	// The mirror holds the first of each pair, and misses the second if there is one.
	for _, ops := range [][]clientv3.Op{{put}, {remove}, {put, put}, {put, remove}} {
		commit := func(op clientv3.Op) int64 {
			resp, err := direct.Txn(rig.Bounded(t)).Then(op).Commit()
			require.NoError(t, err)
			return resp.Header.Revision
		}
		rev := commit(ops[0])
		f.reach(rev)
		sever(link)
		if len(ops) > 1 {
			rev = commit(ops[1])
		}
		rig.Compact(t, direct, rev)
		link.Heal()
		awaitStatus(t, proxy, "the mirror to go on", func(s proxyStatus) bool { return s.Ready && s.CompactRevision == rev })
		f.reach(rev)
	}
	requireRelists(t, proxy, direct)
	require.Zero(t, statusOf(t, proxy).Reseeds)
}

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), rig.Binary(t, program), args...).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

// restore starts the member again from a snapshot, with its cluster's old ID.
func restore(t *testing.T, etcd *rig.Etcd, snapshot string, flags ...string) {
	t.Helper()
	etcd.Kill()
	etcd.DataDir = filepath.Join(t.TempDir(), "restored")
	peer := "http://" + etcd.PeerAddr
	run(t, "etcdutl", append([]string{"snapshot", "restore", snapshot, "--data-dir", etcd.DataDir, "--name", etcd.Name,
		"--initial-cluster", etcd.Name + "=" + peer, "--initial-advertise-peer-urls", peer}, flags...)...)
	etcd.Start()
	etcd.WaitReady()
}

func TestARestoreMakesWatchersListAgain(t *testing.T) {
	t.Parallel()
	// The restored cluster is written up to the mirror's revision plus beyond.
	for name, c := range map[string]struct {
		beyond    int64
		compacted bool
	}{
		"behind the mirror":                   {beyond: -5},
		"level with the mirror":               {beyond: 0},
		"past the mirror":                     {beyond: 10},
		"compacted at the mirror's revision":  {beyond: 0, compacted: true},
		"compacted at the revision due next":  {beyond: 1, compacted: true},
		"compacted well past what it has got": {beyond: 10, compacted: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartEtcd(t)
			direct := etcd.Client()
			proxy, link := linked(t, etcd)
			f := follow(t, proxy.Addr)
			w := write(t, direct)
			snapshot := snapshotOf(t, direct)
			w.advance()
			w.stop()
			want := history(t, direct, f.from)
			f.requireEvents(want)

			sever(link)
			restore(t, etcd, snapshot)
			direct = etcd.Client()
			target := f.seen().rev() + c.beyond
			// Each key is new, so that no event contradicts what the mirror holds.
			for rev := int64(0); rev < target; {
				resp, err := direct.Put(rig.Bounded(t), fmt.Sprintf("%srestored/%d", prefix, rev), "")
				require.NoError(t, err)
				rev = resp.Header.Revision
			}
			if c.compacted {
				rig.Compact(t, direct, target)
			}
			link.Heal()

			require.Equal(t, want, f.requireCompacted().events)
			requireRelists(t, proxy, direct)
		})
	}
}

func snapshotOf(t *testing.T, etcd *clientv3.Client) string {
	t.Helper()
	stream, err := etcd.Snapshot(rig.Bounded(t))
	require.NoError(t, err)
	data, err := io.ReadAll(stream)
	require.NoError(t, err)
	require.NoError(t, stream.Close())
	path := filepath.Join(t.TempDir(), "snapshot.db")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

func TestAnotherClusterAtTheSameAddressMakesWatchersListAgain(t *testing.T) {
	t.Parallel()
	first, second := rig.StartEtcd(t), rig.StartEtcd(t)
	proxy, link := linked(t, first)
	f := follow(t, proxy.Addr)
	fill(t, second.Client(), 200, 0)
	write(t, second.Client())
	write(t, first.Client())

	link.Retarget(second.Addr)
	link.Drop()
	f.requireCompacted().requireStartOf(t, history(t, first.Client(), f.from))
	requireRelists(t, proxy, second.Client())
	require.EqualValues(t, 1, proxy.Metric(`caddy_etcd_watch_cancels_total{reason="history_lost"}`))
	require.EqualValues(t, 1, proxy.Metric("caddy_etcd_reseeds_total"))
}

func TestANamespacedProxyIsRefusedAsAnUpstream(t *testing.T) {
	t.Parallel()
	inner, direct := proxied(t, rig.ProxyOptions{Handler: "namespace /k"})
	write(t, direct)
	outer := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{inner.Addr}, NoWait: true})
	awaitStatus(t, outer, "the reason to be given", func(s proxyStatus) bool {
		return !s.Ready && strings.Contains(s.Reason, "namespace")
	})
	_, err := ask(openStream(rig.Bounded(t), t, rig.Conn(t, outer.Addr)), wholePrefix(0))
	require.ErrorContains(t, err, "namespace")

	inner.Change(func(o *rig.ProxyOptions) { o.Handler = "" })
	requireRelists(t, outer, direct)

	// A namespace that appears under a seeded mirror is just as unfit.
	f := follow(t, outer.Addr)
	f.advance()
	inner.Change(func(o *rig.ProxyOptions) { o.Handler = "namespace /k" })
	f.end().requireStartOf(t, history(t, direct, f.from))
	awaitStatus(t, outer, "the reason to be given again", func(s proxyStatus) bool {
		return !s.Ready && strings.Contains(s.Reason, "namespace")
	})
}
