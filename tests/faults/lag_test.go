package faults

import (
	"io/fs"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAMirrorThatLagsIsNotReady(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	relay, direct := rig.NewRelay(t, etcd.Addr), etcd.Client()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{relay.Addr}, Cluster: "member_sync off\nmax_lag 1s"})
	f := follow(t, proxy.Addr)

	release := relay.Hold(pb.Watch_Watch_FullMethodName)
	fill(t, direct, 1, 0)
	awaitStatus(t, proxy, "the lag to be blamed", func(s proxyStatus) bool {
		return !s.Ready && strings.Contains(s.Reason, "max_lag is 1s") && s.LagSeconds > 1
	})
	code, _ := proxy.GetSite("/readyz")
	require.Equal(t, http.StatusServiceUnavailable, code)
	require.Greater(t, proxy.Metric("caddy_etcd_lag_seconds"), 1.0)
	fill(t, rig.Client(t, proxy.Addr), 1, 0)

	release()
	awaitStatus(t, proxy, "the lag to be gone", func(s proxyStatus) bool { return s.Ready && s.LagSeconds == 0 })
	f.requireAll(direct)
}

func TestAWatchOfAnUnchangedKeyOutlivesACompactionPastTheMirror(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	proxy, link := linked(t, etcd)
	watches := map[string]*follower{}
	for _, key := range []string{"quiet", "changed", "deleted"} {
		watches[key] = open(t.Context(), t, rig.Conn(t, proxy.Addr), &pb.WatchCreateRequest{Key: []byte(key)}).read()
		watches[key].reach(rig.Put(t, direct, key, ""))
	}
	watches["came and went"] = open(t.Context(), t, rig.Conn(t, proxy.Addr), &pb.WatchCreateRequest{Key: []byte("came and went")}).read()

	sever(link)
	rig.Put(t, direct, "changed", "")
	rig.Put(t, direct, "came and went", "")
	for _, key := range []string{"deleted", "came and went"} {
		_, err := direct.Delete(rig.Bounded(t), key)
		require.NoError(t, err)
	}
	rig.Compact(t, direct, fill(t, direct, 5, 0))
	link.Heal()

	for _, key := range []string{"changed", "deleted", "came and went"} {
		watches[key].requireCompacted()
	}
	require.Len(t, watches["quiet"].reach(rig.Put(t, direct, "quiet", "")).events, 2)
	require.EqualValues(t, 1, statusOf(t, proxy).Reseeds)
}

func TestAKeyThatARestoreTookBackIsNotTakenForUnchanged(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	proxy, link := linked(t, etcd)
	_, err := direct.Put(rig.Bounded(t), "setting", "old")
	require.NoError(t, err)
	snapshot := snapshotOf(t, direct)
	f := open(t.Context(), t, rig.Conn(t, proxy.Addr), &pb.WatchCreateRequest{Key: []byte("setting")}).read()
	resp, err := direct.Put(rig.Bounded(t), "setting", "new")
	require.NoError(t, err)
	f.reach(resp.Header.Revision)

	sever(link)
	restore(t, etcd, snapshot)
	direct = etcd.Client()
	rig.Compact(t, direct, fill(t, direct, 20, 0))
	link.Heal()
	f.requireCompacted()
	require.EqualValues(t, 1, statusOf(t, proxy).Cancels["history_lost"])
}

// sizeOf adds up the files under dir, which may come and go meanwhile.
func sizeOf(dir string) (size int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			if info, err := entry.Info(); err == nil {
				size += info.Size()
			}
		}
		return nil
	})
	return size
}

func TestTheMirrorGivesItsDiskBackWhenEtcdDoes(t *testing.T) {
	t.Parallel()
	etcd, dir := rig.StartEtcd(t), t.TempDir()
	direct := etcd.Client()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "mirror_dir " + dir, Handler: "reads mirror"})
	fill(t, direct, 70, 1<<20)
	_, err := direct.Delete(rig.Bounded(t), prefix, clientv3.WithPrefix())
	require.NoError(t, err)
	rig.Compact(t, direct, fill(t, direct, 1, 0))
	awaitStatus(t, proxy, "the mirror to compact", func(s proxyStatus) bool { return s.CompactRevision > 0 })
	require.Greater(t, sizeOf(dir), int64(64<<20))

	f := follow(t, proxy.Addr)
	w := write(t, direct)
	_, err = direct.Defragment(rig.Bounded(t), etcd.Addr)
	require.NoError(t, err)
	rig.Eventually(t, "the file to shrink", func() bool { return sizeOf(dir) < 32<<20 })
	w.advance()

	f.requireAll(direct)
	open(t.Context(), t, rig.Conn(t, proxy.Addr), wholePrefix(f.from)).read().requireAll(direct)
	w.stop()
	requireRelists(t, proxy, direct)
	require.Zero(t, statusOf(t, proxy).Reseeds)
}
