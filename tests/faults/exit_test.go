package faults

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func requirePromptExit(t *testing.T, proxy *rig.Proxy) {
	t.Helper()
	began := time.Now()
	require.NoError(t, proxy.Stop())
	require.Less(t, time.Since(began), 5*time.Second)
}

// waitForLock has the proxy wait for a lock that is held by the key /lock/held.
func waitForLock(t *testing.T, proxy *rig.Proxy, etcd *clientv3.Client) <-chan error {
	t.Helper()
	_, err := etcd.Put(rig.Bounded(t), "/lock/held", "")
	require.NoError(t, err)
	lease, err := etcd.Grant(rig.Bounded(t), 600)
	require.NoError(t, err)
	locks, result := v3lockpb.NewLockClient(rig.Conn(t, proxy.Addr)), make(chan error, 1)
	go func() {
		_, err := locks.Lock(t.Context(), &v3lockpb.LockRequest{Name: []byte("/lock"), Lease: int64(lease.ID)})
		result <- err
	}()
	rig.Eventually(t, "the lock to be queued for", func() bool {
		resp, err := etcd.Get(rig.Bounded(t), "/lock/", clientv3.WithPrefix())
		return err == nil && resp.Count == 2
	})
	return result
}

// freezeWatcher leaves a client that has stopped reading its socket. Its windows
// are so wide that the proxy blocks in the kernel, and not in HTTP/2.
func freezeWatcher(t *testing.T, proxy *rig.Proxy) {
	t.Helper()
	link := rig.NewLink(t, proxy.Addr)
	conn := rig.Conn(t, link.Addr, grpc.WithStaticStreamWindowSize(1<<30), grpc.WithStaticConnWindowSize(1<<30))
	open(t.Context(), t, conn, wholePrefix(0))
	link.Cut()
}

// jam writes more than the kernel buffers for a connection.
func jam(t *testing.T, etcd *clientv3.Client) int64 {
	t.Helper()
	return fill(t, etcd, 48, 256<<10)
}

func TestExitIsPromptAfterAFrozenClientLostItsAccess(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	freezeWatcher(t, proxy)
	jam(t, direct)
	proxy.Change(func(o *rig.ProxyOptions) { o.Handler = "read_only" })
	awaitStatus(t, proxy, "the stream to end", func(s proxyStatus) bool { return s.Streams == 0 })
	requirePromptExit(t, proxy)
}

func TestExitEndsAWatchOverHTTP1(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{Site: wrapped})
	req, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodPost, "http://"+proxy.Addr+"/v3/watch", strings.NewReader(`{"create_request":{"key":"cQ=="}}`))
	require.NoError(t, err)
	resp, err := new(http.Transport).RoundTrip(req)
	require.NoError(t, err)
	defer func() { _ = resp.Body.Close() }()
	write(t, direct)
	require.NoError(t, proxy.Reconfigure(proxy.Options))

	requirePromptExit(t, proxy)
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.Regexp(t, `(?s)"created":true.*"code":14.*shutting down`, string(body))
}

func TestExitIsPromptAndSaysWhereToResume(t *testing.T) {
	t.Parallel()
	for _, reloads := range []int{0, 3} {
		t.Run(fmt.Sprintf("after %d reloads", reloads), func(t *testing.T) {
			t.Parallel()
			proxy, direct := proxied(t, rig.ProxyOptions{Site: wrapped})
			write(t, direct)
			lock := waitForLock(t, proxy, direct)
			freezeWatcher(t, proxy)
			open(t.Context(), t, narrowConn(t, proxy.Addr), wholePrefix(0))
			filled := jam(t, direct)
			// A watch on a mirror that lags would get the jam too, and fall behind.
			awaitStatus(t, proxy, "the mirror to be past the jam", func(s proxyStatus) bool { return s.Revision >= filled })

			followers := []*follower{follow(t, proxy.Addr)}
			quiet := open(t.Context(), t, rig.Conn(t, proxy.Addr), &pb.WatchCreateRequest{Key: []byte("/quiet")}).read()
			for range reloads {
				require.NoError(t, proxy.Reconfigure(proxy.Options))
				followers = append(followers, follow(t, proxy.Addr))
			}
			followers[len(followers)-1].advance()

			requirePromptExit(t, proxy)
			require.Equal(t, codes.Unavailable, status.Code(<-lock))
			require.Greater(t, quiet.requireUnavailable().progress, filled)
			for _, f := range followers {
				ended := f.requireUnavailable()
				require.ErrorContains(t, ended.err, "shutting down")
				require.GreaterOrEqual(t, ended.progress, ended.rev())
				ended.requireStartOf(t, history(t, direct, f.from))
			}
		})
	}
}

func TestExitIsPromptWhileEtcdIsFrozen(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	f := follow(t, proxy.Addr)
	write(t, rig.Client(t, proxy.Addr))
	etcd.Freeze()
	requirePromptExit(t, proxy)
	f.requireUnavailable()
}

func TestAQuietWatchResumesAfterCompaction(t *testing.T) {
	t.Parallel()
	for name, planned := range map[string]bool{"killed": false, "stopped": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// A planned exit must not depend on a notification being due.
			options := rig.ProxyOptions{Handler: "progress_interval 100ms"}
			if planned {
				options.Handler = "progress_interval 1h"
			}
			proxy, direct := proxied(t, options)
			watch := rig.Client(t, proxy.Addr).Watch(rig.Bounded(t), "/quiet", clientv3.WithProgressNotify(), clientv3.WithCreatedNotify())
			require.True(t, (<-watch).Created)
			next := func() clientv3.WatchResponse {
				resp, ok := <-watch
				require.True(t, ok)
				require.NoError(t, resp.Err())
				return resp
			}
			rev := fill(t, direct, 20, 0)
			rig.Compact(t, direct, rev)
			awaitStatus(t, proxy, "the compaction to be noticed", func(s proxyStatus) bool { return s.CompactRevision == rev })

			if planned {
				requirePromptExit(t, proxy)
			}
			for next().Header.Revision < rev {
				continue
			}
			proxy.Kill()
			put, err := direct.Put(rig.Bounded(t), "/quiet", "while away")
			require.NoError(t, err)
			proxy.Restart()
			var events []*clientv3.Event
			for len(events) == 0 {
				events = next().Events
			}
			require.Equal(t, put.Header.Revision, events[0].Kv.ModRevision)
		})
	}
}
