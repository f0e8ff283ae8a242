package members

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// cluster has three members, of which the last is down.
type cluster struct{}

var three = []*pb.Member{{ID: 1, Name: "a"}, {ID: 2, Name: "b"}, {ID: 3, Name: "c"}}

func (cluster) Started(context.Context) ([]*pb.Member, bool) { return three, false }

func (cluster) Roster(context.Context) (upstream.Roster, error) {
	down := upstream.Condition{Fault: errors.New("dial 10.0.0.3: refused")}
	return upstream.Roster{Members: []upstream.SurveyedMember{{Member: three[0]}, {Member: three[1]}, {Member: three[2], Condition: down}}}, nil
}

// asked is an etcd that notes which member each call is for.
type asked []string

func (a *asked) answer(ctx context.Context, c *call.Call) (*call.Reply, error) {
	*a = append(*a, c.Member.GetName())
	return calltest.Answers(nil)(ctx, c)
}

var listed = calltest.Answers(&pb.MemberListResponse{Members: []*pb.Member{
	{ClientURLs: []string{"http://a"}}, {ClientURLs: []string{"http://b"}}, {ClientURLs: []string{"http://c"}}, {Name: "unstarted"},
}})

func list(t *testing.T, bench *calltest.Bench, history *History, urls ...string) []*pb.Member {
	conn := bench.Conn(listed, Advertise{URLs: func() []string { return urls }, History: history})
	resp, err := pb.NewClusterClient(conn).MemberList(t.Context(), &pb.MemberListRequest{})
	require.NoError(t, err)
	return resp.Members
}

func TestEveryStartedMemberHasTheProxysAddress(t *testing.T) {
	all := list(t, new(calltest.Bench), new(History), "https://lb:1")
	require.Equal(t, []string{"https://lb:1"}, all[2].ClientURLs)
	require.Empty(t, all[3].ClientURLs)
	require.Equal(t, []string{"http://proxy.test:2379"}, list(t, new(calltest.Bench), new(History))[0].ClientURLs)
}

func TestCallsAboutOneMemberTakeTurns(t *testing.T) {
	var etcd asked
	client := pb.NewMaintenanceClient(new(calltest.Bench).Conn(etcd.answer, Turns{Upstream: cluster{}, History: new(History), Log: zap.NewNop()}))
	for range 4 {
		_, err := client.Defragment(t.Context(), &pb.DefragmentRequest{})
		require.NoError(t, err)
	}
	require.Equal(t, asked{"a", "b", "c", "a"}, etcd)
}

func TestChecksOnNewConnectionsAfterAListGoRoundTheMembers(t *testing.T) {
	var etcd asked
	history, lister := new(History), new(account.Connection)
	check := func() error {
		conn := (&calltest.Bench{Connection: new(account.Connection)}).Conn(etcd.answer, Rounds{Upstream: cluster{}, History: history})
		_, err := pb.NewMaintenanceClient(conn).Status(t.Context(), &pb.StatusRequest{})
		return err
	}
	list(t, &calltest.Bench{Connection: lister}, history)
	lister.Close()

	require.NoError(t, check())
	require.NoError(t, check())
	failure := check()
	require.ErrorContains(t, failure, `member "c"`)
	require.NotContains(t, failure.Error(), "10.0.0.3")
	require.NoError(t, check(), "the round is over")
	require.Equal(t, asked{"", "b", ""}, etcd)
}
