package upstream

import (
	"context"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
)

// These are the IDs of an etcd that is started with no flags.
var defaultEtcd = Origin{Cluster: 0xcdf818194e3a8c32, Member: 0x8e9e05c52164694d}

const ourCluster, otherCluster = 0xc1, 0xc2

func endpoint(t *testing.T, url string) Endpoint {
	e, err := ParseEndpoint(url, false)
	require.NoError(t, err)
	return e
}

// A scene is an Upstream whose connections are only facts, on a clock of its own.
type scene struct {
	t *testing.T
	*Upstream
	now time.Time
}

// newScene serves a cluster of three, with members 1, 2 and 3 listed at a, b and c.
func newScene(t *testing.T, given ...string) *scene {
	s := &scene{t, New(zap.NewNop()), time.Now()}
	cfg := Config{MemberSync: DefaultMemberSync}
	for _, url := range given {
		cfg.Endpoints = append(cfg.Endpoints, endpoint(t, url))
	}
	s.Configure(cfg)
	s.Suggest(Listing{"a": {1}, "b": {2}, "c": {3}})
	s.members.Store(&[]*pb.Member{{ID: 1}, {ID: 2}, {ID: 3}})
	s.cluster = newClusterChoice(ourCluster, true)
	return s
}

// meet adds a connection that has had its first probe.
func (s *scene) meet(url string, cluster, member uint64, state health) *conn {
	a := s.addresses[endpoint(s.t, url)]
	c := &conn{target: target{endpoint: a.endpoint}, mu: s.mu, choice: s.choice, address: a, dialedAt: s.now, health: state, trouble: errSlow}
	c.own = newOwnConn(nil, s.logins.own.Load(), a)
	c.proof = proof{asked: true, who: Origin{Cluster: cluster, Member: member}, compared: s.cluster.history}
	c.ctx, c.giveUp = context.WithCancelCause(s.t.Context())
	s.conns.shared = append(s.conns.shared, c)
	return c
}

// after makes the decisions that are due once d has passed.
func (s *scene) after(d time.Duration) {
	s.now = s.now.Add(d)
	s.decide(s.now)
	s.updateReadiness(s.now)
}

// settle gives the primary, short calls and waiting calls a connection each.
func (s *scene) settle(url string, members ...uint64) (primary, short, waiting *conn) {
	primary, short, waiting = s.meet(url, ourCluster, members[0], healthy), s.meet(url, ourCluster, members[1], healthy), s.meet(url, ourCluster, members[2], healthy)
	s.after(0)
	require.Same(s.t, primary, s.primary)
	require.NoError(s.t, s.Fault())
	return primary, short, waiting
}

func TestWhatAConnectionMustShow(t *testing.T) {
	ours, founded := &history{cluster: ourCluster}, &history{cluster: defaultEtcd.Cluster}
	named, listed, founder := expectation{named: true}, expectation{members: []uint64{2}}, expectation{members: []uint64{defaultEtcd.Member}}
	for name, c := range map[string]struct {
		expectation
		history  *history
		who      Origin
		evidence evidence
		// refusal is empty if it may carry calls.
		refusal  string
		password bool
	}{
		"any member at a named address":  {named, ours, Origin{ourCluster, 9, 0}, noEvidence, "", true},
		"another cluster there":          {named, ours, Origin{otherCluster, 2, 0}, noEvidence, "its ID is c2", false},
		"another history there":          {named, ours, Origin{ourCluster, 2, 0}, otherHistory, "its history is not", true},
		"nobody in particular there":     {named, ours, Origin{}, noEvidence, "does not say", true},
		"the listed member":              {listed, ours, Origin{ourCluster, 2, 0}, noEvidence, "", true},
		"another member in its place":    {listed, ours, Origin{ourCluster, 3, 0}, sameHistory, "not the one listed", false},
		"nobody in particular in it":     {listed, ours, Origin{}, noEvidence, "does not say", false},
		"a founder with nothing to show": {founder, founded, defaultEtcd, unproved, "proves nothing", false},
		"a founder with our history":     {founder, founded, defaultEtcd, sameHistory, "", true},
		"a founder at a named address":   {named, founded, defaultEtcd, noEvidence, "", true},
	} {
		shown := proof{asked: true, who: c.who, compared: c.history, evidence: c.evidence}
		err := c.verify(shown, c.history)
		if c.refusal == "" {
			require.NoError(t, err, name)
		} else {
			require.ErrorContains(t, err, c.refusal, name)
		}
		require.Equal(t, c.password, c.trusts(shown, c.history), name)
	}
}

func TestAListingNeverLeadsOffTLS(t *testing.T) {
	given, plain, secure := endpoint(t, "https://a"), endpoint(t, "http://b"), endpoint(t, "https://b")
	for name, c := range map[string]struct {
		cfg  Config
		want []Endpoint
	}{
		"https endpoints":          {Config{Endpoints: []Endpoint{given}, MemberSync: time.Second}, []Endpoint{given, secure}},
		"member_sync off":          {Config{Endpoints: []Endpoint{given}}, []Endpoint{given}},
		"a token and a tls block":  {Config{TokenKey: "t", TLS: TLS{CA: "ca.pem"}}, []Endpoint{secure}},
		"a token and no tls block": {Config{TokenKey: "t"}, []Endpoint{plain, secure}},
	} {
		u := New(zap.NewNop())
		u.Configure(c.cfg)
		u.Suggest(Listing{plain.String(): {2}, secure.String(): {2}})
		require.ElementsMatch(t, c.want, slices.Collect(maps.Keys(u.addresses)), name)
	}
}

func TestCallsLeaveASlowMemberOnlyForAHealthyOne(t *testing.T) {
	s := newScene(t, "a", "b", "c")
	primary, short, waiting := s.settle("a", 1, 1, 1)
	link, leader := s.link, s.leader
	primary.health, short.health, waiting.health, waiting.calls = slow, slow, slow, 1
	s.meet("b", ourCluster, 2, leaderless)
	s.after(0)
	s.after(time.Minute)
	require.Error(t, s.Fault())
	require.NoError(t, leader.Err(), "slow is not leaderless")
	require.NoError(t, link.ctx.Err())
	require.Same(t, short, s.conns.pools[shortCalls].take())

	s.settle("b", 2, 2, 2)
	require.Error(t, link.ctx.Err())
	require.NoError(t, waiting.ctx.Err())
	s.after(outdoneWait)
	require.Error(t, waiting.ctx.Err())
}

func TestEachConnectionBehindABalancerIsJudgedByItself(t *testing.T) {
	s := newScene(t, "balancer")
	primary, short, _ := s.settle("balancer", 1, 2, 3)
	short.health, short.calls = leaderless, 1
	again := s.meet("balancer", ourCluster, 2, leaderless)
	s.after(0)
	require.Nil(t, s.conns.pools[shortCalls].take())
	require.Error(t, again.ctx.Err())
	s.after(replaceWait)
	require.Error(t, s.Fault())

	better := s.meet("balancer", ourCluster, 3, healthy)
	s.after(outdoneWait)
	require.Same(t, better, s.conns.pools[shortCalls].take())
	require.Error(t, short.ctx.Err())
	require.Same(t, primary, s.primary)
	require.NoError(t, s.Fault())
}

func TestWaitingCallsOutlastAnElection(t *testing.T) {
	s := newScene(t, "balancer")
	primary, short, waiting := s.settle("balancer", 1, 2, 3)
	primary.health, short.health, waiting.health, waiting.calls = leaderless, leaderless, leaderless, 1
	leader := s.leader
	s.after(0)
	s.after(searchWait)
	require.True(t, s.noLeader)
	require.NoError(t, leader.Err())
	s.after(leaderGrace)
	require.Error(t, leader.Err())

	primary.health = healthy
	s.after(0)
	short.health, waiting.health = healthy, healthy
	s.after(time.Minute)
	require.NoError(t, waiting.ctx.Err())
	require.NoError(t, s.leader.Err())
}

func TestAGivenAddressIsPreferredAndCallsFinishWhereTheyAre(t *testing.T) {
	s := newScene(t, "a")
	_, _, waiting := s.settle("b", 2, 2, 2)
	waiting.calls = 1
	s.settle("a", 1, 1, 1)
	s.after(time.Hour)
	require.NoError(t, waiting.ctx.Err())
	waiting.release()
	s.after(0)
	require.Error(t, waiting.ctx.Err())
}

func TestAConnectionThatItsPeerRetiresIsReplacedUnnoticed(t *testing.T) {
	s := newScene(t, "a")
	primary, _, _ := s.settle("a", 1, 1, 1)
	link := s.link
	primary.calls = 1
	primary.spend()
	s.after(0)
	require.NoError(t, s.Fault())
	next := s.meet("a", ourCluster, 1, healthy)
	s.after(replaceWait / 2)
	require.Same(t, next, s.primary)
	require.Same(t, link, s.link)
	require.NoError(t, primary.ctx.Err())
}

func TestACallOnASpentConnectionEndsWhenItsMemberIsCutOff(t *testing.T) {
	s := newScene(t, "a", "b", "c")
	primary, short, spent := s.settle("a", 1, 1, 1)
	spent.calls = 1
	spent.spend()
	waiting := s.meet("a", ourCluster, 1, healthy)
	s.after(0)
	primary.health, short.health, waiting.health = leaderless, leaderless, leaderless
	s.after(time.Second)
	s.settle("b", 2, 2, 2)
	require.NoError(t, spent.ctx.Err())
	s.after(outdoneWait)
	require.Error(t, spent.ctx.Err())
}

func TestNoCallGoesToAMemberBeforeItsHistoryIsCompared(t *testing.T) {
	s := newScene(t, "a")
	s.after(0)
	for _, state := range []health{leaderless, slow} {
		s.meet("a", ourCluster, 1, state).compared = nil
		s.after(searchWait)
		require.Nil(t, s.primary)
	}
}

func TestCallsWaitForAFailoverAndNotForALongOutage(t *testing.T) {
	s := newScene(t, "a")
	s.after(0)
	_, place, err := s.conns.takeOrQueue(poolKey{class: shortCalls})
	require.NoError(t, err)
	s.after(failoverWait)
	require.ErrorIs(t, place.Value.(*waiter).err, ErrUnreachable)
	for k := range classes {
		require.ErrorIs(t, s.conns.refusal(&s.conns.pools[k], s.now), ErrUnreachable)
	}
}

func TestWhenAnotherClusterIsFollowed(t *testing.T) {
	type answer struct {
		url             string
		cluster, member uint64
		health          health
	}
	gone := func(url string) answer { return answer{url, ourCluster, 0, silent} }
	const never = time.Hour
	for name, c := range map[string]struct {
		given   []string
		answers []answer
		after   time.Duration
	}{
		"at one address of three":   {[]string{"a", "b", "c"}, []answer{{"a", otherCluster, 7, healthy}, gone("b"), gone("c")}, never},
		"at two, with two members":  {[]string{"a", "b", "c"}, []answer{{"a", otherCluster, 7, healthy}, {"b", otherCluster, 8, healthy}, gone("c")}, 0},
		"while one of ours answers": {[]string{"a"}, []answer{{"a", otherCluster, 7, healthy}, {"b", ourCluster, 2, leaderless}, gone("c")}, never},
		"at the only given address": {[]string{"a"}, []answer{{"a", otherCluster, 7, healthy}, gone("b"), gone("c")}, takeoverWait},
		"at learned addresses":      {[]string{"a"}, []answer{gone("a"), {"b", otherCluster, 2, healthy}, {"c", otherCluster, 3, healthy}}, never},
	} {
		s := newScene(t, c.given...)
		elapsed := time.Duration(0)
		for ; elapsed < never; elapsed += time.Second {
			for _, a := range c.answers {
				s.meet(a.url, a.cluster, a.member, a.health)
			}
			if s.after(time.Second); s.cluster.history.cluster == otherCluster {
				break
			}
		}
		require.Equal(t, c.after, elapsed, name)
	}
}

func TestAnIdentitysConnectionIsClosedOnceItHasLongBeenIdle(t *testing.T) {
	s := newScene(t, "a")
	primary, _, _ := s.settle("a", 1, 1, 1)
	c := s.meet("a", ourCluster, 1, healthy)
	key := poolKey{class: shortCalls, identity: Identity{User: "ann"}}
	s.conns.shared = s.conns.shared[:3]
	s.conns.certified[key] = &certifiedPool{pool: pool{poolKey: key}, conns: []*conn{c}}
	for _, idle := range []time.Duration{0, certifiedIdle - time.Second, certifiedIdle} {
		require.NoError(t, c.ctx.Err())
		s.conns.fillCertified(primary, nil, s.now.Add(idle))
	}
	require.ErrorIs(t, context.Cause(c.ctx), errUnneeded)
}

func TestAClusterIsLostOnlyIfNoMemberOfItAnswers(t *testing.T) {
	for name, c := range map[string]struct {
		cluster uint64
		state   health
		lost    bool
	}{
		"no leader": {ourCluster, leaderless, false}, "slow": {ourCluster, slow, false},
		"silent": {ourCluster, silent, true}, "another cluster": {otherCluster, healthy, true},
	} {
		s := newScene(t, "a", "b", "c")
		s.now = s.now.Add(-time.Second)
		s.meet("a", c.cluster, 1, c.state)
		s.updateReadiness(s.now)
		require.Equal(t, c.lost, s.LostFor() > 0, name)
	}
}
