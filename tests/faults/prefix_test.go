package faults

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const onPrefix = "mirror_prefix " + prefix + "\n"

// writeOutside makes n revisions that a mirror of prefix does not see, and returns the last.
func writeOutside(t *testing.T, etcd *clientv3.Client, n int) (rev int64) {
	t.Helper()
	for range n {
		rev = rig.Put(t, etcd, "/outside", "")
	}
	return rev
}

// requireProgress asks a follower's stream for progress, once.
func requireProgress(t *testing.T, f *follower, rev int64) {
	t.Helper()
	// The proxy waits only briefly for etcd's own answer, and then gives the revision that it has.
	var askedAt time.Time
	s := f.until("progress", func(s seen) bool {
		if s.progress < rev && time.Since(askedAt) > time.Second {
			askedAt = time.Now()
			require.NoError(t, f.stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}))
		}
		return s.progress >= rev
	})
	require.Equal(t, rev, s.progress)
}

func TestAPrefixMirrorRefusesWatchesOutsideAndForwardsSuchReads(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{Cluster: onPrefix, Handler: "reads mirror"})
	stream := openStream(rig.Bounded(t), t, rig.Conn(t, proxy.Addr))
	for _, r := range [][2]string{{"/outside", ""}, {"/k", ""}, {"/", "/k0"}, {prefix, "/k1"}, {prefix, "\x00"}} {
		resp, err := ask(stream, &pb.WatchCreateRequest{Key: []byte(r[0]), RangeEnd: []byte(r[1])})
		require.NoError(t, err)
		require.True(t, resp.Created && resp.Canceled, "%q", r)
		require.Contains(t, resp.CancelReason, "mirror_prefix")
	}
	resp, err := ask(stream, wholePrefix(0))
	require.NoError(t, err)
	require.False(t, resp.Canceled)

	rig.Put(t, direct, prefix+"a", "")
	rev, c := writeOutside(t, direct, 3), rig.Client(t, proxy.Addr)
	for start, count := range map[string]int64{prefix: 1, "/outside": 1, "/": 2} {
		got, err := c.Get(rig.Bounded(t), start, clientv3.WithPrefix())
		require.NoError(t, err)
		require.Equal(t, []int64{count, rev}, []int64{got.Count, got.Header.Revision}, start)
	}
	require.Contains(t, proxy.Run("status"), "mirrors only the keys under "+prefix)
}

func TestAPrefixMirrorGoesOnThroughOutagesAndCompactionsWithoutSeeding(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	proxy, link := linkedWith(t, etcd, onPrefix)
	f := follow(t, proxy.Addr)
	// The prefix is empty at first, and later its last change is compacted.
	for round, beyond := range []int{0, 1, 0, 1} {
		if round == 2 {
			f.reach(fill(t, direct, 3, 0))
		}
		rev := writeOutside(t, direct, 5)
		requireProgress(t, f, rev)
		sever(link)
		rev = max(rev, writeOutside(t, direct, beyond))
		rig.Compact(t, direct, rev)
		rev = writeOutside(t, direct, 5)
		link.Heal()
		awaitStatus(t, proxy, "the mirror to go on", func(s proxyStatus) bool { return s.Ready && s.Revision == rev })
	}
	f.reach(fill(t, direct, 1, 0))
	requireRelists(t, proxy, direct)
	require.Zero(t, statusOf(t, proxy).Reseeds)
}

func TestAPrefixMirrorNoticesARestoreThatChangedAKeyInItsGap(t *testing.T) {
	t.Parallel()
	for name, compacted := range map[string]struct{ before, after bool }{
		"with its events": {}, "compacted since": {after: true}, "compacted only before": {before: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartEtcd(t)
			direct := etcd.Client()
			rig.Put(t, direct, prefix+"changed", "before")
			rig.Put(t, direct, prefix+"last", "")
			snapshot := snapshotOf(t, direct)
			proxy, link := linkedWith(t, etcd, onPrefix)
			f := follow(t, proxy.Addr)
			gapEnd := writeOutside(t, direct, 10)
			if requireProgress(t, f, gapEnd); compacted.before {
				rig.Compact(t, rig.Client(t, proxy.Addr), gapEnd)
			}

			sever(link)
			restore(t, etcd, snapshot)
			direct = etcd.Client()
			rig.Put(t, direct, prefix+"changed", "after")
			if rev := writeOutside(t, direct, 9); compacted.after {
				rig.Compact(t, direct, rev)
			}
			link.Heal()
			require.Empty(t, f.requireCompacted().events)
			requireRelists(t, proxy, direct)
		})
	}
}

func TestAPrefixMirrorSeedsFromARestoreWithBumpedRevisions(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	first := fill(t, etcd.Client(), 3, 0)
	restore(t, etcd, snapshotOf(t, etcd.Client()), "--bump-revision=1000000000", "--mark-compacted")
	direct := etcd.Client()
	proxy, _ := linkedWith(t, etcd, onPrefix)
	f := follow(t, proxy.Addr)
	require.Greater(t, f.from, first+1e9)
	write(t, direct).stop()
	f.requireAll(direct)
	requireRelists(t, proxy, direct)
}

func TestANamespacedProxyCanBeTheUpstreamOfAPrefixMirror(t *testing.T) {
	t.Parallel()
	inner, direct := proxied(t, rig.ProxyOptions{Handler: "namespace /tenant"})
	tenant := rig.Client(t, inner.Addr)
	from := fill(t, tenant, 1, 0)
	writeOutside(t, direct, 5)
	write(t, tenant)
	outer := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{inner.Addr}, Cluster: onPrefix + "mirror_check 100ms", Handler: "reads mirror"})
	f := open(t.Context(), t, rig.Conn(t, outer.Addr), wholePrefix(from)).read()
	for range 5 {
		writeOutside(t, direct, 5)
		f.advance()
	}
	f.requireAll(tenant)
	requireRelists(t, outer, tenant)
	rig.Eventually(t, "checks", func() bool { return outer.Metric("caddy_etcd_mirror_checks_total") >= 3 })
	require.Zero(t, statusOf(t, outer).Reseeds)
}

func TestAPrefixMirrorSaysWhyGRPCProxyIsNoUpstream(t *testing.T) {
	t.Parallel()
	g := rig.StartGRPCProxy(t, []string{rig.StartEtcd(t).Addr})
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{g.Addr}, Cluster: onPrefix, NoWait: true})
	awaitStatus(t, proxy, "the reason", func(s proxyStatus) bool { return strings.Contains(s.Reason, "grpc-proxy does not give") })
}

func TestANewPrefixKeepsTheWatchesThatItCovers(t *testing.T) {
	t.Parallel()
	backend, front := rig.Addr(t), rig.Addr(t)
	proxy, direct := proxied(t, rig.ProxyOptions{Cluster: onPrefix, Sites: siteSaying(backend, "routed")})
	kept := follow(t, proxy.Addr)
	write(t, direct)
	rig.Put(t, direct, "/services/a", backend)

	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster, o.Sites = "", o.Sites+routingSite(front) })
	outside := open(t.Context(), t, rig.Conn(t, proxy.Addr), &pb.WatchCreateRequest{Key: []byte("/outside")}).read()
	outside.reach(writeOutside(t, direct, 1))
	requireSays(t, front, "routed")

	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster, o.Sites = onPrefix, "" })
	require.Contains(t, outside.end().cancel.GetCancelReason(), "mirror_prefix")
	kept.requireAll(direct)
}

func TestANewPrefixDoesNotHideARestore(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	snapshot := snapshotOf(t, etcd.Client())
	proxy, link := linkedWith(t, etcd, onPrefix)
	f := follow(t, proxy.Addr)
	f.reach(fill(t, etcd.Client(), 1, 0))
	sever(link)
	restore(t, etcd, snapshot)
	fill(t, etcd.Client(), 2, 0)
	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster = "member_sync off\nmirror_prefix /" })
	link.Heal()
	require.Len(t, f.requireCompacted().events, 1)
}

func routingSite(addr string) string {
	return fmt.Sprintf("http://%s {\nhandle /watch {\netcd_watch /services/\n}\nhandle {\nreverse_proxy {\ndynamic etcd_registry /services/\n}\n}\n}\n", addr)
}

// briefly returns a context for a call that is to be answered at once, if at all.
func briefly(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	t.Cleanup(cancel)
	return ctx
}
