package leases

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A countdown follows what TimeToLive says of one lease.
type countdown struct {
	client *clientv3.Client
	lease  *lease
	seen   []int64
}

// sample skips a failure, as there is no answer without a leader.
func (c *countdown) sample(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	resp, err := c.client.TimeToLive(ctx, clientv3.LeaseID(c.lease.id))
	// A leader that is stepping down may answer "for ever".
	if err == nil && resp.TTL < math.MaxInt32 && (len(c.seen) == 0 || c.seen[len(c.seen)-1] != resp.TTL) {
		c.seen = append(c.seen, resp.TTL)
	}
}

func (c *countdown) rose() bool {
	for i := 1; i < len(c.seen); i++ {
		if c.seen[i] > c.seen[i-1] {
			return true
		}
	}
	return false
}

// A pair is the same lease of 10 s through a strict proxy and a plain one.
type pair struct {
	proxy         *rig.Proxy
	strict, plain countdown
}

func startPair(t *testing.T, c *trio) *pair {
	t.Helper()
	p := &pair{proxy: startProxy(t, strict, c.Endpoints()...)}
	p.strict.client, p.plain.client = rig.Client(t, p.proxy.Addr), rig.Client(t, startProxy(t, "", c.Endpoints()...).Addr)
	p.plain.lease, p.strict.lease = grant(t, p.plain.client, 10, "plain"), grant(t, p.strict.client, 10, "strict")
	return p
}

// samplingUntil returns done, with a sample of both leases before each call.
func (p *pair) samplingUntil(t *testing.T, done func() bool) func() bool {
	return func() bool {
		p.strict.sample(t)
		p.plain.sample(t)
		time.Sleep(50 * time.Millisecond)
		return done()
	}
}

func (p *pair) requireOnlyEtcdsCountdownRose(t *testing.T) {
	t.Helper()
	require.Greater(t, len(p.strict.seen), 3)
	require.False(t, p.strict.rose(), "strict: %v", p.strict.seen)
	require.True(t, p.plain.rose(), "plain: %v", p.plain.seen)
}

func TestTheCountdownGoesOnWhenTheLeaderIsKilled(t *testing.T) {
	t.Parallel()
	c := startTrio(t)
	p := startPair(t, c)
	l := p.strict.lease
	rig.Eventually(t, "4 s to be left", p.samplingUntil(t, past(l.deadline().Add(-4*time.Second))))

	leader := c.Leader()
	survivor := c.clients[c.Besides(leader)[0]]
	strictEnd, plainEnd := watchEnd(t, survivor, "strict"), watchEnd(t, survivor, "plain")
	leader.Kill()
	c.Leader()
	latest := time.Now().Add(max(0, time.Until(l.deadline())) + margin)
	rig.Eventually(t, "both keys to go", p.samplingUntil(t, plainEnd.happened))

	require.WithinRange(t, strictEnd.wait(t), l.earliest(), latest)
	require.Greater(t, plainEnd.wait(t).Sub(p.plain.lease.asked), 15*time.Second)
	p.requireOnlyEtcdsCountdownRose(t)
	require.Equal(t, status{Revoked: 1}, statusOf(t, p.proxy))
	require.EqualValues(t, 1, p.proxy.Metric("caddy_etcd_leases_revoked_total"))
	require.False(t, exists(t, survivor, ownerKey(l.id)))
}

func TestALeaseEndsOnTimeWhileTheLeaderKeepsMoving(t *testing.T) {
	t.Parallel()
	for _, interval := range []time.Duration{3 * time.Second, 5 * time.Second} {
		t.Run(interval.String(), func(t *testing.T) {
			t.Parallel()
			c := startTrio(t)
			p, direct := startPair(t, c), c.Client()
			end := watchEnd(t, direct, "strict")
			c.moveLeaderUntil(t, interval, "the deadline to be well past", p.samplingUntil(t, past(p.strict.lease.deadline().Add(2*margin))))

			p.strict.lease.requireOnTime(t, end.wait(t))
			require.True(t, exists(t, direct, "plain"))
			p.requireOnlyEtcdsCountdownRose(t)
		})
	}
}

// A gateway is a client of the JSON API.
type gateway struct {
	addr, token string
}

// A gatewayReply has the fields of every reply that the tests read.
type gatewayReply struct {
	ID     int64         `json:"ID,string"`
	TTL    int64         `json:"TTL,string"`
	Keys   [][]byte      `json:"keys"`
	Token  string        `json:"token"`
	Result *gatewayReply `json:"result"`
}

func (g gateway) post(t *testing.T, path, format string, args ...any) (reply gatewayReply) {
	t.Helper()
	var headers []string
	if g.token != "" {
		headers = []string{"Authorization", g.token}
	}
	code, body := rig.Fetch(t, http.MethodPost, "http://"+g.addr+path, fmt.Sprintf(format, args...), headers...)
	require.Equal(t, http.StatusOK, code, body)
	require.NoError(t, json.Unmarshal([]byte(body), &reply), body)
	return reply
}

func TestDeadlinesHoldOverJSONAndGRPCWithAuthANamespaceAndReloads(t *testing.T) {
	t.Parallel()
	const seconds = 8
	c := startTrio(t, cheapLogins)
	c.becomeRoot(t, ownerPrefix, "alice/")
	p := rig.StartProxy(t, rig.ProxyOptions{Endpoints: c.Endpoints(), Cluster: strict + asProxy, Handler: "namespace alice/"})
	root, alice, web := c.clients[c.Members[0]], rig.ClientAs(t, p.Addr, "alice", password), gateway{addr: p.Addr}
	web.token = web.post(t, "/v3/auth/authenticate", `{"name":"alice","password":%q}`, password).Token
	stream := openStream(signedIn(t, p.Addr, "alice"), t, p.Addr)

	overGRPC := grant(t, alice, seconds, "grpc")
	overJSON := &lease{id: web.post(t, "/v3/lease/grant", `{"TTL":%d}`, seconds).ID, ttl: seconds * time.Second}
	rig.Must(t)(alice.Put(rig.Bounded(t), "json", "held", clientv3.WithLease(clientv3.LeaseID(overJSON.id))))
	grpcEnd, jsonEnd := watchEnd(t, root, "alice/grpc"), watchEnd(t, root, "alice/json")
	renew(t, stream, overGRPC)

	require.NoError(t, p.Reconfigure(p.Options))
	renew(t, stream, overGRPC)
	overJSON.asked = time.Now()
	require.Equal(t, &gatewayReply{ID: overJSON.id, TTL: seconds}, web.post(t, "/v3/lease/keepalive", `{"ID":"%d"}`, overJSON.id).Result)
	overJSON.answered = time.Now()
	require.NoError(t, p.Reconfigure(p.Options))

	time.Sleep(time.Until(overJSON.answered.Add(3 * time.Second)))
	c.moveLeader(t)
	for _, path := range []string{"/v3/lease/timetolive", "/v3/kv/lease/timetolive"} {
		left := web.post(t, path, `{"ID":"%d","keys":true}`, overJSON.id)
		require.Less(t, left.TTL, int64(seconds-3))
		require.Equal(t, [][]byte{[]byte("json")}, left.Keys)
	}
	visible, err := alice.Get(rig.Bounded(t), "", clientv3.WithPrefix(), clientv3.WithCountOnly())
	require.NoError(t, err)
	require.EqualValues(t, 2, visible.Count, "owner keys are outside the namespace")

	overGRPC.requireOnTime(t, grpcEnd.wait(t))
	overJSON.requireOnTime(t, jsonEnd.wait(t))
	require.Zero(t, statusOf(t, p).Takeovers, "a reload must not change the owner")
}

func TestACredentialThatMayNotRevokeLeavesABacklogAndSaysWhatToGrant(t *testing.T) {
	t.Parallel()
	c := startTrio(t, cheapLogins)
	c.becomeRoot(t, ownerPrefix)
	p, root := startProxy(t, strict+asProxy, c.Endpoints()...), c.clients[c.Members[0]]
	alice := rig.ClientAs(t, p.Addr, "alice", password)
	l := grant(t, alice, 6, "alice/key")
	end := watchEnd(t, root, "alice/key")

	advice := fmt.Sprintf("grant it a role with write on the keys of lease %016x", l.id)
	c.moveLeaderUntil(t, 2*time.Second, "the advice", func() bool { return strings.Contains(p.Log(), advice) })
	require.EqualValues(t, 1, statusOf(t, p).Backlog)
	require.EqualValues(t, 1, p.Metric("caddy_etcd_lease_backlog"))
	require.Zero(t, statusOf(t, p).Revoked)
	require.False(t, end.happened())

	rig.Permit(t, root, "proxy", rig.ReadWrite("alice/"))
	c.moveLeaderUntil(t, 2*time.Second, "the key to go", end.happened)
	rig.Eventually(t, "the backlog to clear", func() bool { return statusOf(t, p).Backlog == 0 })
	require.False(t, exists(t, root, ownerKey(l.id)))
}

func TestManyOverdueLeasesAreRevokedAtALimitedRate(t *testing.T) {
	t.Parallel()
	const leases, seconds = 3000, 15
	c := startTrio(t)
	p, direct := startProxy(t, strict, c.Endpoints()...), c.clients[c.Members[0]]
	last := grantMany(t, rig.Client(t, p.Addr), leases, seconds)
	// By then the proxy has seen that nobody renews them.
	time.Sleep(time.Until(last.answered.Add(seconds * time.Second * 3 / 5)))
	p.Freeze()
	c.moveLeader(t)
	c.moveLeaderUntil(t, 3*time.Second, "every deadline to pass", past(last.deadline()))
	c.moveLeader(t)
	thawed := time.Now()
	p.Thaw()

	require.Greater(t, statusOf(t, p).Backlog, int64(leases/2))
	rig.Eventually(t, "the backlog to clear", func() bool { return statusOf(t, p).Strict == 0 })
	// A lease that ran out while others were still being granted was etcd's to end.
	revoked := statusOf(t, p).Revoked
	require.Greater(t, revoked, int64(leases/2))
	require.LessOrEqual(t, revoked, int64(leases))
	require.Greater(t, time.Since(thawed), time.Duration(revoked-100)*time.Millisecond, "at most 1,000 a second")
	keys, err := direct.Get(rig.Bounded(t), ownerPrefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
	require.NoError(t, err)
	require.Zero(t, keys.Count)
	// A member lists the leases that it knows of, and that read has brought this one up to date.
	left, err := direct.Leases(rig.Bounded(t))
	require.NoError(t, err)
	require.Empty(t, left.Leases)
}

// The term of a read tells strict mode whether etcd has restarted its countdowns.
func TestAReadFromTheMirrorShowsTheLastElectionAtOnce(t *testing.T) {
	t.Parallel()
	c := startTrio(t)
	p := rig.StartProxy(t, rig.ProxyOptions{Endpoints: c.Endpoints(), Handler: "reads mirror"})
	direct, proxied := c.Client(), rig.Client(t, p.Addr)
	termAt := func(client *clientv3.Client) uint64 {
		resp, err := client.Get(rig.Bounded(t), "any")
		require.NoError(t, err)
		return resp.Header.RaftTerm
	}
	for range 5 {
		c.moveLeader(t)
		elected := termAt(direct)
		require.GreaterOrEqual(t, termAt(proxied), elected)
	}
}
