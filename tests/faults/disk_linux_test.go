package faults

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// limitFiles fails the proxy's writes past size in any file, as a full disk
// would, until the result is called.
func limitFiles(t *testing.T, proxy *rig.Proxy, size uint64) (lift func()) {
	t.Helper()
	var old unix.Rlimit
	require.NoError(t, unix.Prlimit(proxy.PID(), unix.RLIMIT_FSIZE, nil, &old))
	require.NoError(t, unix.Prlimit(proxy.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: old.Max}, nil))
	return func() { require.NoError(t, unix.Prlimit(proxy.PID(), unix.RLIMIT_FSIZE, &old, nil)) }
}

func TestAFullDiskSparesOtherSitesAndLosesNothing(t *testing.T) {
	t.Parallel()
	for name, compacting := range map[string]bool{"while applying": false, "while compacting": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			site, dir := rig.Addr(t), t.TempDir()
			proxy, direct := proxied(t, rig.ProxyOptions{Cluster: "mirror_dir " + dir, Handler: "reads mirror", Sites: siteSaying(site, "up")})
			through := rig.Client(t, proxy.Addr)
			rev := fill(t, direct, 20, 100<<10)
			_, err := through.Get(rig.Bounded(t), prefix)
			require.NoError(t, err)
			f := follow(t, proxy.Addr)

			lift := limitFiles(t, proxy, 1<<20)
			if compacting {
				rig.Compact(t, through, rev)
			}
			write(t, direct)
			fill(t, direct, 20, 100<<10)
			ended := f.requireUnavailable()
			awaitStatus(t, proxy, "the disk to be blamed", func(s proxyStatus) bool {
				return !s.Ready && strings.Contains(s.Reason, "file too large")
			})
			requireSays(t, site, "up")
			code, _ := proxy.GetSite("/livez")
			require.Equal(t, http.StatusOK, code)
			put := fill(t, through, 1, 0)
			got, err := through.Get(rig.Bounded(t), prefix+"fill/0")
			require.NoError(t, err)
			require.Equal(t, put, got.Kvs[0].ModRevision)

			lift()
			proxy.WaitReady()
			want := history(t, direct, f.from)
			ended.requireStartOf(t, want)
			open(t.Context(), t, rig.Conn(t, proxy.Addr), wholePrefix(f.from)).read().requireEvents(want)
			require.Len(t, entries(t, dir), 1, "failed stores are removed")
			require.NoError(t, proxy.Stop())
		})
	}
}

func TestAMirrorFileThatCannotBeReadIsReplacedUnnoticed(t *testing.T) {
	t.Parallel()
	for name, compacting := range map[string]bool{"while applying": false, "while compacting": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			proxy, direct := proxied(t, rig.ProxyOptions{Cluster: "mirror_dir " + dir})
			rev := fill(t, rig.Client(t, proxy.Addr), 50, 8<<10)
			f := follow(t, proxy.Addr)
			f.reach(fill(t, direct, 1, 0))

			// Reading the lost pages faults, as it does on a disk that has failed.
			require.NoError(t, os.Truncate(filepath.Join(dir, entries(t, dir)[0], "mirror.db"), 0))
			if compacting {
				rig.Compact(t, rig.Client(t, proxy.Addr), rev)
			}
			write(t, direct)
			awaitStatus(t, proxy, "a new store", func(s proxyStatus) bool { return s.Ready && s.Reseeds == 1 })
			f.requireAll(direct)
			require.Len(t, entries(t, dir), 1)
			requirePromptExit(t, proxy)
		})
	}
}

func entries(t *testing.T, dir string) (names []string) {
	t.Helper()
	list, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range list {
		names = append(names, entry.Name())
	}
	return names
}

func TestOnlyTheLeftoversOfADeadProxyAreRemoved(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	neighbour, direct := proxied(t, rig.ProxyOptions{Cluster: "mirror_dir " + dir})
	f := follow(t, neighbour.Addr)
	write(t, direct)
	kept := entries(t, dir)
	proxy := rig.StartProxy(t, neighbour.Options)
	before := entries(t, dir)
	require.Len(t, before, 2)

	proxy.Restart()
	proxy.WaitReady()
	require.Len(t, entries(t, dir), 2)
	require.NotEqual(t, before, entries(t, dir))
	open(t.Context(), t, rig.Conn(t, proxy.Addr), wholePrefix(f.from)).read().requireAll(direct)

	require.NoError(t, proxy.Stop())
	require.Equal(t, kept, entries(t, dir))
	f.requireAll(direct)
}
