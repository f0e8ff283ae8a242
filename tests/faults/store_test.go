package faults

import (
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAProxyOfARestoreWithBumpedRevisionsOutlastsARestartOfEtcd(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, cheapLogins)
	fill(t, etcd.Client(), 3, 0)
	rig.EnableAuth(t, etcd.Client(), rootPassword, rig.NewUser("reader", "secret", rig.Read("")))
	restore(t, etcd, snapshotOf(t, rootAt(t, etcd.Addr)), "--bump-revision=1000000000", "--mark-compacted")
	keepers := []keeper{startKeeper(t, etcd, rootLogin), startKeeper(t, etcd, rootLogin+onPrefix), startKeeper(t, etcd, "username reader\npassword secret\n")}

	etcd.Kill()
	for _, k := range keepers {
		rig.Eventually(t, "the loss to show", func() bool { return !k.Ready() })
	}
	etcd.Start()
	for _, k := range keepers {
		k.WaitReady()
		require.NoError(t, k.Stop())
		require.False(t, k.start())
	}
	rig.Must(t)(rootAt(t, etcd.Addr).AuthDisable(rig.Bounded(t)))
	for _, k := range keepers {
		requireRelists(t, k.Proxy, etcd.Client())
		require.Zero(t, statusOf(t, k.Proxy).Reseeds)
	}
}

func TestHistoryThatEndsWhereAKeyIsDeletedAndPutAgainLosesNothing(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct, key := etcd.Client(), prefix+"replaced"
	rig.Put(t, direct, key, "old")
	replaced, err := direct.Txn(rig.Bounded(t)).Then(clientv3.OpDelete(key, clientv3.WithFromKey()), clientv3.OpPut(key, "new")).Commit()
	require.NoError(t, err)
	there := replaced.Header.Revision
	// The history grows old while that is the last revision. What is written later stays young.
	const age = 3 * time.Second
	k := startKeeper(t, etcd, "history "+age.String()+"\nmirror_check 100ms\n")
	time.Sleep(age)
	rig.Compact(t, rig.Client(t, k.Addr), rig.Put(t, direct, prefix+"later", ""))
	k.Change(func(o *rig.ProxyOptions) {
		o.Cluster = strings.Replace(o.Cluster, "history "+age.String(), "history 1h", 1)
	})
	require.Equal(t, there, statusOf(t, k.Proxy).CompactRevision)

	for range 2 {
		checks := k.Metric("caddy_etcd_mirror_checks_total")
		rig.Eventually(t, "two checks", func() bool { return k.Metric("caddy_etcd_mirror_checks_total") > checks+1 })
		got, err := rig.Client(t, k.Addr).Get(rig.Bounded(t), key)
		require.NoError(t, err)
		require.Equal(t, "new", string(got.Kvs[0].Value))
		resumed := <-rig.Client(t, k.Addr).Watch(rig.Bounded(t), key, clientv3.WithRev(there))
		require.NoError(t, resumed.Err())
		require.Len(t, resumed.Events, 2)
		require.Zero(t, statusOf(t, k.Proxy).Reseeds)
		require.NoError(t, k.Stop())
		require.False(t, k.start())
	}
}

// storedHash is a value that looks like one of etcd's own password hashes, but for its cost.
const storedHash = "$2a$10$N9qo8uLOickgx2ZMRZoMyeIjZAgcfl7p92ldGxad68LJZdL17lhWy"

var passwordHash = regexp.MustCompile(`\$2a\$04\$[./\w]{53}`)

// hashesUnder counts the password hashes in all files under dir.
func hashesUnder(t *testing.T, dir string) (n int) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		n += len(passwordHash.FindAll(content, -1))
		return err
	}))
	return n
}

// etcdWithUsers has auth on, and hashes on several pages of its file. It returns root's client.
func etcdWithUsers(t *testing.T) (*rig.Etcd, *clientv3.Client) {
	etcd := rig.StartEtcd(t, cheapLogins)
	admin := etcd.Client()
	for i := range 60 {
		rig.Must(t)(admin.UserAdd(rig.Bounded(t), fmt.Sprint("user", i), "password"))
	}
	rig.Put(t, admin, prefix+"hash", storedHash)
	fill(t, admin, 12, 1<<20)
	rig.EnableAuth(t, admin, rootPassword)
	return etcd, rootAt(t, etcd.Addr)
}

func rootAt(t *testing.T, addr string) *clientv3.Client {
	return rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, Username: "root", Password: rootPassword})
}

// requireHistoryFromTheStart is for a proxy of etcdWithUsers.
func requireHistoryFromTheStart(t *testing.T, proxy *rig.Proxy) {
	t.Helper()
	first := <-rootAt(t, proxy.Addr).Watch(rig.Bounded(t), prefix+"hash", clientv3.WithRev(1))
	require.NoError(t, first.Err())
	require.Equal(t, storedHash, string(first.Events[0].Kv.Value))
}

func TestSeedingAsRootLeavesNoPasswordHashInAnyFile(t *testing.T) {
	t.Parallel()
	etcd, _ := etcdWithUsers(t)
	require.Positive(t, hashesUnder(t, etcd.DataDir))
	dir := t.TempDir()
	var stalled atomic.Bool
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{stallingOnce(t, etcd.Addr, 8<<20, &stalled)}, Cluster: rootLogin + "member_sync off\nmirror_keep\nmirror_dir " + dir, NoWait: true,
	})
	rig.Eventually(t, "most of the snapshot to be sent", stalled.Load)
	proxy.Kill()
	require.Zero(t, hashesUnder(t, dir), "after a kill during the download")

	proxy.Restart()
	proxy.WaitReady()
	require.NotContains(t, proxy.Log(), "seeding from a range")
	require.Zero(t, hashesUnder(t, dir))
	requireHistoryFromTheStart(t, proxy)
	require.NoError(t, proxy.Stop())
	require.Zero(t, hashesUnder(t, dir))
}

func TestReleasedKeptMirrorKeepsItsHistoryAndLosesItsPasswordHashes(t *testing.T) {
	t.Parallel()
	etcd, root := etcdWithUsers(t)
	dir := t.TempDir()
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr}, Cluster: rootLogin + "history 1h\nmirror_keep\nmirror_dir " + dir, Binary: rig.Binary(t, "released"), GoServer: true,
	})
	require.NoError(t, proxy.Stop())
	require.Positive(t, hashesUnder(t, dir))
	now, err := root.Get(rig.Bounded(t), prefix+"hash")
	require.NoError(t, err)
	rig.Compact(t, root, now.Header.Revision)

	proxy.Upgrade()
	proxy.WaitReady()
	require.Zero(t, hashesUnder(t, dir))
	requireHistoryFromTheStart(t, proxy)
}

// stallingOnce relays connections to target. The first to bring so many bytes back brings no more.
func stallingOnce(t *testing.T, target string, size int64, stalled *atomic.Bool) (addr string) {
	listener, err := net.Listen("tcp", rig.Addr(t))
	require.NoError(t, err)
	var relaying sync.WaitGroup
	t.Cleanup(func() { _ = listener.Close(); relaying.Wait() })
	relay := func(client net.Conn) {
		defer func() { _ = client.Close() }()
		server, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer func() { _ = server.Close() }()
		relaying.Go(func() {
			_, err := io.CopyN(client, server, size)
			if err == nil && stalled.Swap(true) {
				_, _ = io.Copy(client, server)
			}
		})
		_, _ = io.Copy(server, client)
	}
	relaying.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			relaying.Go(func() { relay(client) })
		}
	})
	return listener.Addr().String()
}
