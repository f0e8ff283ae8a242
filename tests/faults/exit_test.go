package faults

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func requirePromptExit(t *testing.T, proxy *rig.Proxy) {
	t.Helper()
	began := time.Now()
	require.NoError(t, proxy.Stop())
	require.Less(t, time.Since(began), 5*time.Second)
}

// waitForLock has the proxy wait for a lock that is never released.
func waitForLock(t *testing.T, proxy *rig.Proxy, etcd *clientv3.Client) <-chan error {
	t.Helper()
	_, err := etcd.Put(bounded(t), "/lock/held", "")
	require.NoError(t, err)
	lease, err := etcd.Grant(bounded(t), 600)
	require.NoError(t, err)
	locks, result := v3lockpb.NewLockClient(rig.Conn(t, proxy.Addr)), make(chan error, 1)
	go func() {
		_, err := locks.Lock(t.Context(), &v3lockpb.LockRequest{Name: []byte("/lock"), Lease: int64(lease.ID)})
		result <- err
	}()
	rig.Eventually(t, "the lock to be queued for", func() bool {
		resp, err := etcd.Get(bounded(t), "/lock/", clientv3.WithPrefix())
		return err == nil && resp.Count == 2
	})
	return result
}

func TestExitIsPromptAndSaysWhereToResume(t *testing.T) {
	t.Parallel()
	for _, reloads := range []int{0, 3} {
		t.Run(fmt.Sprintf("after %d reloads", reloads), func(t *testing.T) {
			t.Parallel()
			proxy, direct := proxied(t, rig.ProxyOptions{Site: wrapped})
			write(t, direct)
			lock := waitForLock(t, proxy, direct)
			frozen := rig.NewLink(t, proxy.Addr)
			follow(t, frozen.Addr)
			frozen.Cut()
			open(t.Context(), t, narrowConn(t, proxy.Addr), wholePrefix(0))
			// This is more than the kernel buffers for the frozen client.
			filled := fill(t, direct, 48, 256<<10)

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
			watch := rig.Client(t, proxy.Addr).Watch(bounded(t), "/quiet", clientv3.WithProgressNotify(), clientv3.WithCreatedNotify())
			require.True(t, (<-watch).Created)
			next := func() clientv3.WatchResponse {
				resp, ok := <-watch
				require.True(t, ok)
				require.NoError(t, resp.Err())
				return resp
			}
			rev := fill(t, direct, 20, 0)
			compact(t, direct, rev)
			awaitStatus(t, proxy, "the compaction to be noticed", func(s cluster.Status) bool { return s.CompactRevision == rev })

			if planned {
				requirePromptExit(t, proxy)
			}
			for next().Header.Revision < rev {
				continue
			}
			proxy.Kill()
			put, err := direct.Put(bounded(t), "/quiet", "while away")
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
