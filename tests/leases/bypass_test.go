package leases

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAStrictLeaseThatIsRenewedDirectlyLivesThroughAMoveOfTheLeader(t *testing.T) {
	t.Parallel()
	const leases, seconds = 5, 6
	c := startTrio(t)
	p, direct := startProxy(t, strict, c.Endpoints()...), c.Client()
	proxied := rig.Client(t, p.Addr)
	// The move finds each of the leases at another age.
	var held []*lease
	for range leases {
		l := grant(t, proxied, seconds)
		rig.Must(t)(direct.KeepAlive(t.Context(), clientv3.LeaseID(l.id)))
		held = append(held, l)
		time.Sleep(time.Second)
	}
	dead := grant(t, proxied, seconds, "dead")
	end := watchEnd(t, direct, "dead")
	time.Sleep(time.Second / 2)
	c.moveLeader(t)

	dead.requireOnTime(t, end.wait(t))
	for _, l := range held {
		left, err := direct.TimeToLive(rig.Bounded(t), clientv3.LeaseID(l.id))
		require.NoError(t, err)
		require.Positive(t, left.TTL)
	}
	rig.Eventually(t, "the proxy to give the leases up", func() bool { return statusOf(t, p).Strict == 0 })
	require.LessOrEqual(t, statusOf(t, p).Revoked, int64(1))
}

func TestAForgedOwnerKeyEndsNoLease(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, cheapLogins)
	rig.EnableAuth(t, etcd.Client(), password, append(users(""), rig.NewUser("mallory", password, rig.ReadWrite("/")))...)
	p := startProxy(t, strict+asProxy, etcd.Addr)
	root, mallory := rig.ClientAs(t, etcd.Addr, "root", password), rig.ClientAs(t, p.Addr, "mallory", password)
	l, own := grant(t, rig.ClientAs(t, p.Addr, "alice", password), longTTL, "alice/key"), grant(t, mallory, longTTL)
	const forged = `{"format":1,"owner":"mallory","expired":true}`

	_, err := mallory.Txn(rig.Bounded(t)).Then(clientv3.OpPut(ownerKey(l.id), forged, clientv3.WithLease(clientv3.LeaseID(l.id)))).Commit()
	require.ErrorContains(t, err, "permission denied")
	for _, attachedTo := range []int64{0, own.id} {
		rig.Put(t, mallory, ownerKey(l.id), forged, clientv3.WithLease(clientv3.LeaseID(attachedTo)))
		// A start sweeps, and this key's end shows that it has.
		const noLease = 1<<63 - 1
		since := rig.Put(t, root, ownerKey(noLease), forged)
		p.Restart()
		p.WaitReady()
		<-root.Watch(rig.Bounded(t), ownerKey(noLease), clientv3.WithRev(since+1))

		renew(t, openStream(signedIn(t, p.Addr, "alice"), t, p.Addr), l)
		require.True(t, exists(t, root, "alice/key"))
		require.Zero(t, statusOf(t, p).Revoked)
	}
}

func TestALeaseWhoseOwnerDiedWhileRevokingItEndsWithoutHarmToItsHoldersStream(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, cheapLogins)
	rig.EnableAuth(t, etcd.Client(), password, users("")...)
	p, root := startProxy(t, strict+asProxy, etcd.Addr), rig.ClientAs(t, etcd.Addr, "root", password)
	alice := rig.ClientAs(t, p.Addr, "alice", password)
	marked, other := grant(t, alice, longTTL, "alice/key"), grant(t, alice, longTTL)
	rig.Put(t, root, ownerKey(marked.id), `{"format":1,"owner":"gone","expired":true}`, clientv3.WithLease(clientv3.LeaseID(marked.id)))

	stream := openStream(signedIn(t, p.Addr, "alice"), t, p.Addr)
	send(t, stream, marked.id)
	expect(t, stream, &lease{id: marked.id})
	renew(t, stream, other)
	require.False(t, exists(t, root, "alice/key"))
	require.False(t, exists(t, root, ownerKey(marked.id)))
}

func TestAUserThatMayReadOnlyTheMirrorsPrefixSweepsUpOwnerKeys(t *testing.T) {
	t.Parallel()
	const leftovers = 2500
	etcd := rig.StartEtcd(t, cheapLogins)
	admin := etcd.Client()
	live := grant(t, admin, longTTL, "elsewhere/key")
	rig.Put(t, admin, ownerKey(live.id), `{"format":1,"owner":"another"}`)
	for first := int64(1); first <= leftovers; first += 100 {
		var puts []clientv3.Op
		for id := range int64(100) {
			puts = append(puts, clientv3.OpPut(ownerKey(first+id), `{"format":1,"owner":"gone"}`))
		}
		rig.Must(t)(admin.Txn(rig.Bounded(t)).Then(puts...).Commit())
	}
	rig.EnableAuth(t, admin, password, rig.NewUser("proxy", password, rig.Read("/"), rig.ReadWrite(ownerPrefix)))

	p, root := startProxy(t, strict+asProxy+"mirror_prefix /", etcd.Addr), rig.ClientAs(t, etcd.Addr, "root", password)
	rig.Eventually(t, "the leftover keys to go", func() bool {
		keys, err := root.Get(rig.Bounded(t), ownerPrefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
		return err == nil && keys.Count == 1
	})
	require.True(t, exists(t, root, ownerKey(live.id)))
	require.NotContains(t, p.Log(), "cannot sweep")
}
