// Package login says whom a login counts for, and learns whose the new token is.
package login

import (
	"context"
	"net/http"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
)

// Stage counts a login for a user only if the caller is already known to be that user.
type Stage struct {
	Logins *account.Logins
	// Named is told when a request's client has another name.
	Named func(*http.Request, account.Name)
}

// Concerns takes Authenticate.
func (Stage) Concerns(m *call.Method) bool { return m.Path == pb.Auth_Authenticate_FullMethodName }

// Handle keeps whoever guesses at another's password from choosing whose allowance that takes.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	user, bearer := c.LoginName(), c.Caller.Bearer()
	if name := c.Account.Name(); name != user && name != bearer {
		c.Account = c.Account.Reopen(bearer, c.Caller.Entrance)
		s.Named(c.HTTP, bearer)
	}
	reply, err := next(ctx, c)
	var resp pb.AuthenticateResponse
	if err == nil && reply.Decode(&resp) == nil && resp.Token != "" {
		s.Logins.Add(authtoken.Bare(resp.Token), user)
	}
	return reply, err
}
