package leases

import (
	"context"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	streamsOpened = `grpc_server_started_total{grpc_method="LeaseKeepAlive"}`
	renewals      = "etcd_debugging_lease_renewed_total"
)

func TestEachRequestGetsOneReplyInOrderOverFewStreams(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		const clients, each, unknown = 40, 30, 12345
		etcd := rig.StartEtcd(t)
		p := startProxy(t, mode, etcd.Addr)
		c := rig.Client(t, p.Addr)
		leases := []*lease{grant(t, c, longTTL), grant(t, c, longTTL+1), {id: unknown}}

		streams := make([]keepAlives, clients)
		for i := range streams {
			streams[i] = openStream(rig.Bounded(t), t, p.Addr)
			for j := range each {
				send(t, streams[i], leases[(i+j)%len(leases)].id)
			}
			require.NoError(t, streams[i].CloseSend())
		}
		for i, stream := range streams {
			for j := range each {
				expect(t, stream, leases[(i+j)%len(leases)])
			}
			_, err := stream.Recv()
			require.ErrorIs(t, err, io.EOF)
		}
		require.GreaterOrEqual(t, etcd.Metric(renewals), float64(clients*2), "etcd renews each client's leases")
		require.LessOrEqual(t, etcd.Metric(renewals), float64(clients*each*2/3), "and no more often than it was asked to")
		require.Less(t, etcd.Metric(streamsOpened), float64(clients))
	})
}

func TestAStreamLeftOpenRenewsNothingUnasked(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		etcd := rig.StartEtcd(t)
		p := startProxy(t, mode, etcd.Addr)
		stream, c := openStream(rig.Bounded(t), t, p.Addr), rig.Client(t, p.Addr)
		l, end := grant(t, c, 4, "key"), watchEnd(t, etcd.Client(), "key")
		time.Sleep(time.Until(l.asked.Add(time.Second)))
		renew(t, stream, l)

		l.requireOnTime(t, end.wait(t))
		require.EqualValues(t, 1, etcd.Metric(renewals))
		send(t, stream, l.id)
		expect(t, stream, &lease{id: l.id})
	})
}

func TestAnUpstreamFailureIsRetriedAndNotPassedOn(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		etcd := rig.StartEtcd(t)
		link := rig.NewLink(t, etcd.Addr)
		p := startProxy(t, mode+"member_sync off", link.Addr)
		l, stream := grant(t, rig.Client(t, p.Addr), longTTL), openStream(rig.Bounded(t), t, p.Addr)
		renew(t, stream, l)

		for _, outage := range []struct{ begin, end func() }{
			{link.Cut, func() { link.Drop(); link.Heal() }},
			{etcd.Kill, etcd.Start},
		} {
			outage.begin()
			send(t, stream, l.id)
			send(t, stream, l.id)
			rig.Eventually(t, "the proxy to notice", func() bool { return !p.Ready() })
			outage.end()
			expect(t, stream, l)
			expect(t, stream, l)
		}
		require.NoError(t, stream.CloseSend())
		_, err := stream.Recv()
		require.ErrorIs(t, err, io.EOF, "a retry must not bring a second reply")
	})
}

func signedIn(t *testing.T, addr, user string) context.Context {
	t.Helper()
	return metadata.AppendToOutgoingContext(rig.Bounded(t), rpctypes.TokenFieldNameGRPC, rig.Login(t, rig.Conn(t, addr), user, password))
}

func TestARefusalEndsOnlyTheStreamThatEarnedIt(t *testing.T) {
	inBothModes(t, func(t *testing.T, mode string) {
		etcd := rig.StartEtcd(t, cheapLogins)
		rig.EnableAuth(t, etcd.Client(), password, users(ownerPrefix)...)
		p := startProxy(t, mode+asProxy, etcd.Addr)
		hers, his := grant(t, rig.ClientAs(t, p.Addr, "alice", password), longTTL, "alice/key"), grant(t, rig.ClientAs(t, p.Addr, "bob", password), longTTL, "bob/key")
		alice, bob := signedIn(t, p.Addr, "alice"), signedIn(t, p.Addr, "bob")
		// The second shares its token, and so its upstream streams, with one that is refused.
		bystanders := map[*lease]keepAlives{hers: openStream(alice, t, p.Addr), his: openStream(bob, t, p.Addr)}

		for want, caller := range map[error]context.Context{
			rpctypes.ErrGRPCPermissionDenied: bob,
			rpctypes.ErrGRPCUserEmpty:        rig.Bounded(t),
			rpctypes.ErrGRPCInvalidAuthToken: metadata.AppendToOutgoingContext(rig.Bounded(t), rpctypes.TokenFieldNameGRPC, "stale.1"),
		} {
			const around = 50
			refused := openStream(caller, t, p.Addr)
			for i := range around {
				if i == around/2 {
					send(t, refused, hers.id)
				}
				for l, stream := range bystanders {
					send(t, stream, l.id)
				}
			}
			_, err := refused.Recv()
			require.EqualError(t, err, want.Error())
			for l, stream := range bystanders {
				for range around {
					expect(t, stream, l)
				}
			}
		}
	})
}

func TestTheRefusalOfAReadOnlyTierIsPassedOn(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	inner := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Handler: "read_only"})
	outer := startProxy(t, "", inner.Addr)
	l := grant(t, etcd.Client(), longTTL)

	_, want := openStream(rig.Bounded(t), t, inner.Addr).Recv()
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	stream := openStream(ctx, t, outer.Addr)
	send(t, stream, l.id)
	_, err := stream.Recv()
	require.EqualError(t, err, want.Error())
}

// etcd answers for a lease that has run out only once it has revoked it, and
// revokes 1,000 a second. Its stream stands still until then.
func TestALeaseAwaitingRevocationHoldsUpNoOtherClient(t *testing.T) {
	t.Parallel()
	const pile, seconds, pending = 9000, 12, 64
	etcd := rig.StartEtcd(t)
	p, direct := startProxy(t, "", etcd.Addr), etcd.Client()
	live := grant(t, direct, longTTL)
	last := grantMany(t, direct, pile, seconds)
	etcd.Freeze()
	time.Sleep(time.Until(last.deadline()))
	etcd.Thaw()
	p.WaitReady()

	// The pending requests are enough to stop every stream that there is at first.
	late, punctual := make([]keepAlives, pending), openStream(rig.Bounded(t), t, p.Addr)
	for i := range late {
		late[i] = openStream(rig.Bounded(t), t, p.Addr)
		send(t, late[i], last.id)
	}
	rig.Eventually(t, "the shared streams to open", func() bool { return statusOf(t, p).Streams >= 16 })
	renew(t, punctual, live)
	left, err := direct.TimeToLive(rig.Bounded(t), clientv3.LeaseID(last.id))
	require.NoError(t, err)
	require.Positive(t, left.GrantedTTL, "the live lease had to wait for the other's revocation")
	for _, stream := range late {
		expect(t, stream, &lease{id: last.id})
	}
	rig.Eventually(t, "the extra streams to close", func() bool { return statusOf(t, p).Streams <= 16 })
}
