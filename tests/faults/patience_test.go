package faults

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestALoneMemberThatDefragmentsStillHasALeader(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	inner := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	outer := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{inner.Addr}})
	withLeader, lease := clientv3.WithRequireLeader(t.Context()), grant(t, etcd.Client())
	var followers []*follower
	for _, addr := range []string{etcd.Addr, inner.Addr, outer.Addr} {
		followers = append(followers, open(withLeader, t, rig.Conn(t, addr), wholePrefix(0)).read())
	}

	finish := defragment(t, etcd, outer.Addr)
	lasting := time.After(16 * time.Second)
	awaitReason(t, inner, "has not finished a read in time")
	conn := rig.Conn(t, outer.Addr)
	keepAlives, err := pb.NewLeaseClient(conn).LeaseKeepAlive(withLeader)
	require.NoError(t, err)
	require.NoError(t, keepAlives.Send(&pb.LeaseKeepAliveRequest{ID: lease}))
	var read errgroup.Group
	read.Go(func() error {
		_, err := pb.NewKVClient(conn).Range(t.Context(), &pb.RangeRequest{Key: []byte(prefix)})
		return err
	})
	<-lasting
	require.NoError(t, finish())
	require.NoError(t, read.Wait(), "a read waits, as it does on etcd")
	renewed, err := keepAlives.Recv()
	require.NoError(t, err)
	require.Positive(t, renewed.TTL)

	write(t, rig.Client(t, outer.Addr))
	for _, f := range followers {
		f.requireAll(etcd.Client())
	}
}

func TestADefragmentationOutlastsTheMoveThatItCauses(t *testing.T) {
	t.Parallel()
	n := startNetwork(t, 3)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: n.addrs(n.Members...)})
	busy := inUse(t, proxy, n.EtcdCluster)
	w := write(t, rig.Client(t, proxy.Addr))
	// The members before it in the list have their turns first.
	client := rig.Client(t, proxy.Addr)
	list, err := client.MemberList(rig.Bounded(t))
	require.NoError(t, err)
	for range slices.IndexFunc(list.Members, func(m *pb.Member) bool { return m.Name == busy.Name }) {
		_, err := client.Defragment(rig.Bounded(t), proxy.Addr)
		require.NoError(t, err)
	}
	finish := defragment(t, busy, proxy.Addr)
	rig.Eventually(t, "other calls to leave the member", func() bool { return strings.Contains(proxy.Log(), "giving up a connection") })
	w.advance()
	require.NoError(t, finish())
}

func TestKeepAlivesWaitForASlowLeader(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		mode    string
		clients int
	}{"one client": {"", 1}, "many clients": {"", 40}, "strict": {"leases strict", 3}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := startNetwork(t, 3)
			// Only a follower passes renewals over the network.
			proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: n.addrs(n.besides(n.Leader())[0]), Cluster: c.mode})
			client, ctx := rig.Client(t, proxy.Addr), rig.Bounded(t)
			n.renewalDelay.Store(int64(3 * time.Second))
			var renewing errgroup.Group
			for range c.clients {
				lease := clientv3.LeaseID(grant(t, client))
				renewing.Go(func() error { _, err := client.KeepAliveOnce(ctx, lease); return err })
			}
			require.NoError(t, renewing.Wait())
			if c.clients == 1 {
				streams := inUse(t, proxy, n.EtcdCluster).Metric(`grpc_server_started_total{grpc_method="LeaseKeepAlive"}`)
				require.EqualValues(t, 1, streams, "the renewal was not tried again")
			}
		})
	}
}

func TestALongOutageIsReportedAtOnce(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*rig.Etcd){"killed": (*rig.Etcd).Kill, "frozen": (*rig.Etcd).Freeze} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.StartEtcd(t)
			proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Handler: "reads mirror"})
			kv := pb.NewKVClient(rig.Conn(t, proxy.Addr))
			harm(etcd)
			// The first may be sent before the loss is known. The second waits for a failover.
			requireRefusal(t, proxy)
			requireRefusal(t, proxy)

			// A call that waited for another would reach its deadline.
			hurried, cancel := context.WithTimeout(t.Context(), 4*time.Second)
			defer cancel()
			for range 5 {
				_, err := kv.Put(hurried, &pb.PutRequest{Key: []byte(prefix)})
				require.Equal(t, codes.Unavailable, status.Code(err), "%v", err)
				_, err = kv.Range(hurried, &pb.RangeRequest{Key: []byte(prefix)})
				require.Equal(t, codes.Unavailable, status.Code(err), "%v", err)
			}
			live := rig.StartEtcd(t)
			fill(t, rig.Client(t, proxy.Addr, live.Addr), 4, 0)
		})
	}
}

func TestARequireLeaderWatchIsRefusedAsSoonAsEtcdRefusesIt(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{})
	inner := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints()})
	outer := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{inner.Addr}})
	survivor := inUse(t, inner, etcd)
	watch := func(conn *grpc.ClientConn) error {
		ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(rig.Bounded(t)))
		defer cancel()
		_, err := ask(openStream(ctx, t, conn), wholePrefix(0))
		return err
	}
	direct, proxies := rig.Conn(t, survivor.Addr), []*grpc.ClientConn{rig.Conn(t, outer.Addr), rig.Conn(t, inner.Addr)}

	for _, m := range etcd.Members {
		if m != survivor {
			m.Kill()
		}
	}
	rig.Eventually(t, "etcd to refuse", func() bool { return watch(direct) != nil })
	for _, conn := range proxies {
		require.ErrorIs(t, watch(conn), rpctypes.ErrGRPCNoLeader)
	}
	other(etcd, survivor).Start()
	rig.Eventually(t, "etcd to accept", func() bool { return watch(direct) == nil })
	for _, conn := range proxies {
		rig.Eventually(t, "the proxy to accept", func() bool { return watch(conn) == nil })
	}
}

func TestAMirrorThatLagsMakesNoCallMissItsDeadline(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	relay := rig.NewRelay(t, etcd.Addr)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{relay.Addr}, Cluster: "member_sync off\nleases strict", Handler: "reads mirror"})
	relay.Hold(pb.Watch_Watch_FullMethodName)
	client := rig.Client(t, proxy.Addr)
	rev, lease := fill(t, client, 3, 0), clientv3.LeaseID(grant(t, client))

	for name, c := range map[string]struct {
		deadline time.Duration
		call     func(context.Context) error
	}{
		"Compact":    {5 * time.Second, func(ctx context.Context) error { _, err := client.Compact(ctx, rev); return err }},
		"Range":      {2 * time.Second, func(ctx context.Context) error { _, err := client.Get(ctx, prefix); return err }},
		"TimeToLive": {5 * time.Second, func(ctx context.Context) error { _, err := client.TimeToLive(ctx, lease); return err }},
		"KeepAlive":  {5 * time.Second, func(ctx context.Context) error { _, err := client.KeepAliveOnce(ctx, lease); return err }},
		"Grant": {5 * time.Second, func(ctx context.Context) error {
			_, err := pb.NewLeaseClient(client.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 600})
			return err
		}},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
		require.NoError(t, c.call(ctx), name)
		cancel()
	}
	require.Less(t, statusOf(t, proxy).Revision, rev)
}

func TestALearnerAnswersAsItWouldDirectly(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	fill(t, etcd.Client(), 1, 0)
	peer := rig.Addr(t)
	added, err := etcd.Client().MemberAddAsLearner(rig.Bounded(t), []string{"http://" + peer})
	require.NoError(t, err)
	learner := rig.StartJoiner(t, rig.Binary(t, "etcd"), "learner", "--initial-cluster-state=existing",
		"--listen-peer-urls=http://"+peer, "--initial-advertise-peer-urls=http://"+peer,
		fmt.Sprintf("--initial-cluster=m0=http://%s,learner=http://%s", etcd.PeerAddr, peer))
	answers := func(addr string) (texts []string) {
		conn := rig.Conn(t, addr)
		kv, key := pb.NewKVClient(conn), []byte(prefix+"fill/0")
		stale, staleErr := kv.Range(rig.Bounded(t), &pb.RangeRequest{Key: key, Serializable: true}, grpc.WaitForReady(true))
		_, readErr := kv.Range(rig.Bounded(t), &pb.RangeRequest{Key: key})
		_, putErr := kv.Put(rig.Bounded(t), &pb.PutRequest{Key: key})
		state, statusErr := pb.NewMaintenanceClient(conn).Status(rig.Bounded(t), &pb.StatusRequest{})
		_, watchErr := ask(openStream(rig.Bounded(t), t, conn), wholePrefix(0))
		return []string{fmt.Sprint(stale.GetCount(), staleErr), fmt.Sprint(readErr), fmt.Sprint(putErr), fmt.Sprint(state.GetIsLearner(), statusErr), fmt.Sprint(watchErr)}
	}
	rig.Eventually(t, "the learner to catch up", func() bool { return answers(learner.Addr)[0] == "1 <nil>" })

	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{learner.Addr}, NoWait: true})
	awaitReason(t, proxy, "not supported for learner")
	require.Equal(t, answers(learner.Addr), answers(proxy.Addr))

	rig.Eventually(t, "the learner's promotion", func() bool {
		_, err := etcd.Client().MemberPromote(rig.Bounded(t), added.Member.ID)
		return err == nil
	})
	awaitStatus(t, proxy, "the proxy to be ready", func(s proxyStatus) bool { return s.Ready })
	requireRelists(t, proxy, etcd.Client())
}
