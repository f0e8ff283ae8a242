package leases

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAnOwnerKeyIsWrittenOnceAndGoesWithItsLease(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	p, direct := startProxy(t, strict, etcd.Addr), etcd.Client()
	c, stream := rig.Client(t, p.Addr), openStream(rig.Bounded(t), t, p.Addr)
	kept, revoked, orphaned := grant(t, c, longTTL), grant(t, c, longTTL), grant(t, c, longTTL)
	for range 5 {
		renew(t, stream, kept)
	}

	resp, err := direct.Get(rig.Bounded(t), ownerKey(kept.id))
	require.NoError(t, err)
	require.Len(t, resp.Kvs, 1)
	require.Regexp(t, `^\{"format":1,"owner":"[^"]*/\w{8}"\}$`, string(resp.Kvs[0].Value))
	require.Zero(t, resp.Kvs[0].Lease)
	require.EqualValues(t, 1+3, resp.Header.Revision, "one write for each grant, and none for a keep-alive")
	require.Equal(t, status{Leases: 3, Strict: 3, Streams: 1}, statusOf(t, p))
	for name, want := range map[string]float64{"leases": 3, "strict_leases": 3, "upstream_keepalive_streams": 1} {
		require.Equal(t, want, p.Metric("caddy_etcd_"+name), name)
	}

	expired := grant(t, c, 2)
	rig.Must(t)(c.Revoke(rig.Bounded(t), clientv3.LeaseID(revoked.id)))
	watchEnd(t, direct, ownerKey(revoked.id)).wait(t)
	watchEnd(t, direct, ownerKey(expired.id)).wait(t)
	require.Zero(t, statusOf(t, p).Revoked, "without an election, etcd is on time by itself")

	p.Kill()
	rig.Must(t)(direct.Revoke(rig.Bounded(t), clientv3.LeaseID(orphaned.id)))
	p.Restart()
	watchEnd(t, direct, ownerKey(orphaned.id)).wait(t)
	require.True(t, exists(t, direct, ownerKey(kept.id)))
}

func TestLeasesWithoutAnOwnerKeyAreLeftToEtcd(t *testing.T) {
	t.Parallel()
	const seconds, chosenID = 5, 77
	c := startTrio(t)
	p, direct := startProxy(t, strict, c.Endpoints()...), c.Client()
	// An earlier lease with the same ID has left its key.
	rig.Must(t)(direct.Put(rig.Bounded(t), ownerKey(chosenID), `{"format":1,"owner":"gone","expired":true}`))
	rig.Must(t)(pb.NewLeaseClient(rig.Conn(t, p.Addr)).LeaseGrant(rig.Bounded(t), &pb.LeaseGrantRequest{ID: chosenID, TTL: seconds}))
	leases := []*lease{{id: chosenID, ttl: seconds * time.Second}, grant(t, direct, seconds)}
	stream := openStream(rig.Bounded(t), t, p.Addr)
	for _, l := range leases {
		renew(t, stream, l)
		require.False(t, exists(t, direct, ownerKey(l.id)))
	}

	c.moveLeaderUntil(t, 2*time.Second, "the deadline to be well past", past(leases[1].deadline().Add(margin)))
	for _, l := range leases {
		renew(t, stream, l)
	}
	require.Zero(t, statusOf(t, p).Strict)
}

func TestStrictModeCoversALeaseOfANamespaceAndNoOtherCanRenewIt(t *testing.T) {
	t.Parallel()
	const seconds = 5
	c := startTrio(t)
	options := rig.ProxyOptions{Endpoints: c.Endpoints(), Cluster: strict, Handler: "namespace /blue/"}
	green := options.AddSite(t, "namespace /green/")
	p, direct := rig.StartProxy(t, options), c.Client()
	l := grant(t, rig.Client(t, p.Addr), seconds, "held")
	require.True(t, exists(t, direct, ownerKey(l.id)))
	require.EqualValues(t, 1, statusOf(t, p).Strict)

	end, stranger := watchEnd(t, direct, "/blue/held"), rig.Client(t, green)
	c.moveLeaderUntil(t, 2*time.Second, "the lease to end", func() bool {
		_, err := stranger.KeepAliveOnce(rig.Bounded(t), clientv3.LeaseID(l.id))
		require.Error(t, err)
		return end.happened()
	})
	l.requireOnTime(t, end.wait(t))
}

func TestAReloadTurnsStrictModeOnAndOff(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	p, direct := startProxy(t, "", etcd.Addr), etcd.Client()
	c, stream := rig.Client(t, p.Addr), openStream(rig.Bounded(t), t, p.Addr)
	first := grant(t, c, longTTL)
	renew(t, stream, first)
	for _, mode := range []string{strict, ""} {
		require.NoError(t, p.Reconfigure(rig.ProxyOptions{Endpoints: p.Options.Endpoints, Cluster: mode}))
		l := grant(t, c, longTTL)
		renew(t, stream, l)
		require.Equal(t, mode == strict, exists(t, direct, ownerKey(l.id)))
		require.Equal(t, mode == strict, statusOf(t, p).Strict == 1)
	}
	require.False(t, exists(t, direct, ownerKey(first.id)))
}

func TestACredentialThatMayNotWriteOwnerKeysLeavesLeasesToEtcdAndSaysSo(t *testing.T) {
	t.Parallel()
	const grants, advice = 100, "grant it a role with readwrite on --prefix " + ownerPrefix
	etcd := rig.StartEtcd(t, cheapLogins)
	rig.EnableAuth(t, etcd.Client(), password, users()...)
	p := startProxy(t, strict+asProxy, etcd.Addr)
	alice, stream := rig.ClientAs(t, p.Addr, "alice", password), openStream(signedIn(t, p.Addr, "alice"), t, p.Addr)
	for range grants {
		renew(t, stream, grant(t, alice, longTTL))
	}
	require.Zero(t, statusOf(t, p).Strict)
	require.Contains(t, p.Log(), advice)
	require.Less(t, strings.Count(p.Log(), advice), grants/4, "clients must not be able to fill the log")
}

// etcd goes on renewing leases when it has no room for writes.
func TestAHolderCanChangeProxyWhileEtcdIsFull(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	first, second := startProxy(t, strict, etcd.Addr), startProxy(t, strict, etcd.Addr)
	l := grant(t, rig.Client(t, first.Addr), longTTL)
	rig.Must(t)(pb.NewMaintenanceClient(rig.Conn(t, etcd.Addr)).Alarm(rig.Bounded(t), &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: 1, Alarm: pb.AlarmType_NOSPACE}))

	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	renew(t, openStream(ctx, t, second.Addr), l)
	require.False(t, exists(t, etcd.Client(), ownerKey(l.id)), "the first proxy must have lost its claim")
}
