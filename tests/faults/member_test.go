package faults

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestStreamsDoNotNoticeTheLossOfAMember(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(*rig.Etcd, *rig.Link){
		"killed":  func(m *rig.Etcd, _ *rig.Link) { m.Kill() },
		"frozen":  func(m *rig.Etcd, _ *rig.Link) { m.Freeze() },
		"cut off": func(_ *rig.Etcd, l *rig.Link) { l.Cut() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.Cluster(t, 3, rig.EtcdOptions{})
			options := rig.ProxyOptions{Cluster: "member_sync off"}
			links := map[*rig.Etcd]*rig.Link{}
			for _, m := range etcd.Members {
				links[m] = rig.NewLink(t, m.Addr)
				options.Endpoints = append(options.Endpoints, links[m].Addr)
			}
			proxy := rig.StartProxy(t, options)
			victim := inUse(t, proxy, etcd)
			survivor := other(etcd, victim).Client()
			f := follow(t, proxy.Addr)
			write(t, survivor)
			through := write(t, rig.Client(t, proxy.Addr))

			harm(victim, links[victim])
			through.advance()
			f.requireAll(survivor)
			require.NotSame(t, victim, inUse(t, proxy, etcd))
			require.Zero(t, statusOf(t, proxy).Reseeds)
			require.EqualValues(t, 1, statusOf(t, proxy).UpstreamWatches)
		})
	}
}

func TestRequireLeaderStreamsOutlastALeaderChange(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{})
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints()})
	f := open(clientv3.WithRequireLeader(t.Context()), t, rig.Conn(t, proxy.Addr), wholePrefix(0)).read()
	w := write(t, rig.Client(t, proxy.Addr))

	for range 3 {
		leader := etcd.Leader()
		next := other(etcd, leader)
		status, err := next.Client().Status(rig.Bounded(t), next.Addr)
		require.NoError(t, err)
		_, err = leader.Client().MoveLeader(rig.Bounded(t), status.Header.MemberId)
		require.NoError(t, err)
		w.advance()
	}
	f.requireAll(etcd.Client())
	require.Zero(t, statusOf(t, proxy).Reseeds)
}

func TestQuorumLossEndsOnlyRequireLeaderStreams(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 2, rig.EtcdOptions{})
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints()})
	conn, withLeader := rig.Conn(t, proxy.Addr), clientv3.WithRequireLeader(t.Context())
	victim := inUse(t, proxy, etcd)
	survivor := other(etcd, victim).Client()
	plain, strict := follow(t, proxy.Addr), open(withLeader, t, conn, wholePrefix(0)).read()
	w := write(t, survivor)

	victim.Freeze()
	ended := strict.end()
	require.ErrorIs(t, ended.err, rpctypes.ErrGRPCNoLeader)
	_, err := ask(openStream(withLeader, t, conn), wholePrefix(0))
	require.ErrorIs(t, err, rpctypes.ErrGRPCNoLeader)
	require.False(t, proxy.Ready())
	late := open(rig.Bounded(t), t, conn, wholePrefix(plain.from)).read()

	victim.Thaw()
	proxy.WaitReady()
	again := open(withLeader, t, conn, wholePrefix(plain.from)).read()
	w.advance()
	want := history(t, survivor, plain.from)
	ended.requireStartOf(t, want)
	for _, f := range []*follower{plain, late, again} {
		f.requireEvents(want)
	}
	require.Zero(t, statusOf(t, proxy).Reseeds)
}

func TestAWatchMadeBeforeEtcdIsUpWaitsForIt(t *testing.T) {
	t.Parallel()
	etcd, site := rig.NewCluster(t, 1, rig.EtcdOptions{}), rig.Addr(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints(), Sites: siteSaying(site, "up"), NoWait: true})
	requireSays(t, site, "up")
	require.False(t, proxy.Ready())
	f := &follower{t: t, stream: openStream(t.Context(), t, rig.Conn(t, proxy.Addr)), from: 1}
	require.NoError(t, f.stream.Send(createRequest(wholePrefix(f.from))))
	awaitStatus(t, proxy, "the stream to be held", func(s proxyStatus) bool { return s.Streams == 1 })

	etcd.Start()
	write(t, etcd.Client())
	f.read().requireAll(etcd.Client())
}

func TestMemberSyncOutlivesEveryGivenEndpoint(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 1, rig.EtcdOptions{})
	first := etcd.Members[0]
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints(), Cluster: "member_sync 1s"})
	f := follow(t, proxy.Addr)
	w := write(t, rig.Client(t, proxy.Addr))

	direct := etcd.AddMember().Client()
	awaitStatus(t, proxy, "the new member to be listed", func(s proxyStatus) bool {
		return len(s.Members) == 2 && len(s.Members[0].ClientURLs)+len(s.Members[1].ClientURLs) == 2
	})
	status, err := direct.Status(rig.Bounded(t), first.Addr)
	require.NoError(t, err)
	rig.Eventually(t, "the first member to be removed", func() bool {
		_, err := direct.MemberRemove(rig.Bounded(t), status.Header.MemberId)
		return err == nil || strings.Contains(err.Error(), "member not found")
	})
	first.Kill()
	w.advance()
	f.requireAll(direct)

	// The endpoints are as dead as before, so a reload must keep what was learned.
	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster = "member_sync 2s\nusername mirror\npassword secret" })
	w.advance()
	f.requireAll(direct)
	require.Zero(t, statusOf(t, proxy).Reseeds)
}

func TestTheProxyNeverFollowsItself(t *testing.T) {
	t.Parallel()
	etcd := rig.NewCluster(t, 1, rig.EtcdOptions{})
	member := etcd.Members[0]
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: etcd.Endpoints(), Handler: "reads mirror", NoWait: true})
	member.Flags = []string{"--advertise-client-urls=http://" + proxy.Addr}
	etcd.Start()
	proxy.WaitReady()
	inUse(t, proxy, etcd)
	f := follow(t, proxy.Addr)
	w := write(t, member.Client())

	w.stop()
	require.Error(t, member.Stop(), "etcd ends by raising the signal")
	rig.Eventually(t, "the proxy to refuse its own probes", func() bool {
		return proxy.Metric(`caddy_etcd_rpcs_total{code="FailedPrecondition"}`) >= 3
	})
	require.False(t, proxy.Ready())
	require.EqualValues(t, 1, statusOf(t, proxy).Streams)

	etcd.Start()
	write(t, member.Client())
	f.requireAll(member.Client())
}

func TestTheMirrorLeavesAMemberThatItsPeersCannotReach(t *testing.T) {
	t.Parallel()
	etcd := rig.NewCluster(t, 3, rig.EtcdOptions{})
	victim, survivor := etcd.Members[0], etcd.Members[1].Client()
	peers := rig.NewLink(t, victim.PeerAddr)
	victim.PeerAddr, victim.Flags = peers.Addr, []string{"--listen-peer-urls=http://" + victim.PeerAddr}
	etcd.Start()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{victim.Addr}})
	require.Same(t, victim, inUse(t, proxy, etcd))
	f := follow(t, proxy.Addr)
	w := write(t, rig.Client(t, proxy.Addr))

	peers.Cut()
	rig.Eventually(t, "the proxy to move", func() bool { return inUse(t, proxy, etcd) != victim })
	w.advance()
	f.requireAll(survivor)
	require.Zero(t, statusOf(t, proxy).Reseeds)
}
