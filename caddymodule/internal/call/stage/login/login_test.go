package login

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// as makes calls count for a user, as its token would.
type as struct {
	Stage
	user account.Name
}

func (a as) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	c.Account = c.Account.Reopen(a.user, c.Caller.Entrance)
	return next(ctx, c)
}

func TestALoginCountsForAUserOnlyIfTheCallerIsThatUser(t *testing.T) {
	var bench calltest.Bench
	var charged account.Name
	etcd := func(ctx context.Context, c *call.Call) (*call.Reply, error) {
		charged = c.Account.Name()
		return calltest.Answers(&pb.AuthenticateResponse{Token: "of " + string(c.LoginName())})(ctx, c)
	}
	stage := Stage{Logins: &bench.Clients.Logins, Named: func(*http.Request, account.Name) {}}
	auth := pb.NewAuthClient(bench.Conn(etcd, as{user: "user:alice"}, stage))

	for name, want := range map[string]account.Name{"alice": "user:alice", "bob": calltest.Caller} {
		resp, err := auth.Authenticate(t.Context(), &pb.AuthenticateRequest{Name: name})
		require.NoError(t, err)
		require.Equal(t, want, charged)
		owner, _ := bench.Clients.Logins.Find(resp.Token)
		require.EqualValues(t, "user:"+name, owner)
	}
}
