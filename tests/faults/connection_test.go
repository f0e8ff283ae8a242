package faults

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const lockName = "/lock"

func grant(t *testing.T, client *clientv3.Client) int64 {
	t.Helper()
	lease, err := client.Grant(rig.Bounded(t), 600)
	require.NoError(t, err)
	return int64(lease.ID)
}

func lock(ctx context.Context, locks v3lockpb.LockClient, lease int64) (unlock func() error, err error) {
	held, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: []byte(lockName), Lease: lease})
	return func() error {
		_, err := locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key})
		return err
	}, err
}

func awaitQueue(t *testing.T, direct *clientv3.Client, length int64) {
	t.Helper()
	rig.Eventually(t, "the lock's queue to fill", func() bool {
		resp, err := direct.Get(rig.Bounded(t), lockName, clientv3.WithPrefix(), clientv3.WithCountOnly())
		return err == nil && resp.Count == length
	})
}

// A balancer gives the mirror, short calls and waiting calls a member each.
func TestWritesResumeWhicheverMemberBehindABalancerIsLost(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*network, *rig.Etcd) func(){"cut off": (*network).cutOff, "without peers": (*network).isolate} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNetwork(t, 3)
			balancer := n.balancer(t, n.Members...)
			proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{balancer.Addr}, Cluster: "member_sync off"})
			f := follow(t, proxy.Addr)
			w := write(t, rig.Client(t, proxy.Addr))
			for _, victim := range n.Members {
				heal := harm(n, victim)
				balancer.Balance(n.addrs(n.besides(victim)...)...)
				w.advance()
				f.requireAll(n.besides(victim)[0].Client())
				heal()
				balancer.Balance(n.addrs(n.Members...)...)
				victim.WaitReady()
			}
			require.Zero(t, statusOf(t, proxy).Reseeds)
		})
	}
}

func TestALockCallEndsWithItsMember(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*testing.T, *network, *rig.Etcd){
		"cut off":       func(_ *testing.T, n *network, m *rig.Etcd) { n.cutOff(m) },
		"without peers": func(_ *testing.T, n *network, m *rig.Etcd) { n.isolate(m) },
		"frozen":        func(_ *testing.T, _ *network, m *rig.Etcd) { m.Freeze() },
		"defragmenting": func(t *testing.T, _ *network, m *rig.Etcd) { defragment(t, m, m.Addr) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNetwork(t, 3)
			proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: n.addrs(n.Members...)})
			victim, direct := inUse(t, proxy, n.EtcdCluster), n.Client()
			locks := v3lockpb.NewLockClient(rig.Conn(t, proxy.Addr))
			unlock, err := lock(t.Context(), locks, grant(t, direct))
			require.NoError(t, err)
			lease, ctx := grant(t, direct), rig.Bounded(t)
			var waiting errgroup.Group
			waiting.Go(func() error { _, err := lock(ctx, locks, lease); return err })
			awaitQueue(t, direct, 2)

			harm(t, n, victim)
			err = waiting.Wait()
			require.Equal(t, codes.Unavailable, status.Code(err), "%v", err)
			rig.Eventually(t, "the holder to unlock", func() bool { return unlock() == nil })
			_, err = lock(rig.Bounded(t), locks, lease)
			require.NoError(t, err)
		})
	}
}

func TestWaitingCallsLeaveRoomForOthersWhereStreamsAreLimited(t *testing.T) {
	t.Parallel()
	const waiters = 300
	etcd := rig.StartEtcd(t, "--max-concurrent-streams=128")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	client, locks := rig.Client(t, proxy.Addr), v3lockpb.NewLockClient(rig.Conn(t, proxy.Addr))
	holder := grant(t, client)
	unlock, err := lock(t.Context(), locks, holder)
	require.NoError(t, err)
	var waiting errgroup.Group
	for range waiters {
		lease := grant(t, client)
		waiting.Go(func() error {
			unlock, err := lock(t.Context(), locks, lease)
			if err != nil {
				return err
			}
			return unlock()
		})
	}
	awaitQueue(t, etcd.Client(), waiters+1)

	_, err = client.KeepAliveOnce(rig.Bounded(t), clientv3.LeaseID(holder))
	require.NoError(t, err)
	var puts errgroup.Group
	kv, ctx := pb.NewKVClient(rig.Conn(t, proxy.Addr)), rig.Bounded(t)
	for i := range 1000 {
		puts.Go(func() error { _, err := kv.Put(ctx, &pb.PutRequest{Key: fmt.Append(nil, i)}); return err })
	}
	require.NoError(t, puts.Wait())
	require.NoError(t, unlock())
	require.NoError(t, waiting.Wait())
	require.NotContains(t, proxy.Log(), "giving up a connection")
}
