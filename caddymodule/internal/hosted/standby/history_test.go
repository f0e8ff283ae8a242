package standby

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
)

func TestOnlyAClusterThatStandbysFoundedAndRunIsCompactedByDefault(t *testing.T) {
	for name, c := range map[string]struct {
		token, discovered string
		otherIsHosted     bool
		configured, want  time.Duration
	}{
		"endpoints":                      {},
		"endpoints, among standbys":      {otherIsHosted: true},
		"a token, beside an etcd":        {token: "t"},
		"a token, among standbys":        {token: "t", otherIsHosted: true, want: time.Hour},
		"endpoints in place of a token":  {discovered: "d", otherIsHosted: true, want: time.Hour},
		"a setting, beside an etcd":      {configured: time.Minute, want: time.Minute},
		"turned off, and among standbys": {token: "t", otherIsHosted: true, configured: -1, want: -1},
	} {
		n := New(&member.Dir{State: member.State{MemberID: 1, Discovered: c.discovered}}, zap.NewNop())
		n.Discovery.Token, n.Member.Compaction = c.token, c.configured
		n.Configure(n.Config)
		v := &view{
			members: []*pb.Member{{ID: 1, ClientURLs: []string{"own"}}, {ID: 2, ClientURLs: []string{"other"}}, {ID: 3, Name: "never started"}},
			hosted:  map[uint64]bool{2: c.otherIsHosted},
		}
		require.Equal(t, c.want, n.retention(v), name)
	}
}

func TestTheLeadIsPassedOnAtMostOnceAMinuteAndToTheFormerLeaderLast(t *testing.T) {
	const self = 4
	var s succession
	now := time.Now()
	dueAfter := func(wait time.Duration, leader uint64) bool {
		now = now.Add(wait)
		s.observe(now, self, leader)
		return s.due(now)
	}
	require.False(t, dueAfter(0, 2))
	require.False(t, dueAfter(time.Hour, 0))
	require.False(t, dueAfter(time.Second, self))
	require.True(t, dueAfter(handOverAfter, self))
	voters := []*pb.Member{{ID: 1}, {ID: 2}, {ID: 3}}
	require.Equal(t, []*pb.Member{voters[2], voters[0], voters[1]}, s.order(voters))

	s.triedAt = now
	require.False(t, dueAfter(time.Second, 3))
	require.False(t, dueAfter(time.Second, self))
	require.False(t, dueAfter(handOverAfter, self))
	require.True(t, dueAfter(handOverInterval, self))
	require.Equal(t, voters, s.order(voters))
}
