// Package names lets every proxy know whose a simple token is, with nothing shared between them.
//
// A login's token is handed out with its user's name attached. A proxy that meets it checks that claim
// once, since etcd lets a user look up itself and nobody else. A token whose user cannot be found out is
// treated as invalid, so that its client logs in again.
package names

import (
	"context"
	"net/http"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/singleflight"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// checkTimeout bounds the question about a claim. A call that can do without waits only vitalWait.
	checkTimeout = 5 * time.Second
	vitalWait    = 250 * time.Millisecond
	// authLife is how long it counts that auth was found off.
	authLife = time.Second
)

// Stage comes before all that go by the client's name.
type Stage struct {
	Clients *account.Book
	// Named is told when a request's client has another name.
	Named func(*http.Request, account.Name)
	// Attach is false if the tokens of the handler's clients go to etcd's members too. Those take only
	// bare ones, which must then pass here.
	Attach bool
	// AsCaller makes calls with the credential in their context.
	AsCaller pb.AuthClient
	// Auth says whether auth is on, by an answer up to maxAge old.
	Auth func(ctx context.Context, maxAge time.Duration) upstream.AuthMode

	checks singleflight.Group
}

// Concerns leaves out health checks, which must not wait for etcd.
func (*Stage) Concerns(m *call.Method) bool { return !m.Of("Health") }

// Handle has etcd itself refuse a token without a name, so that each method fails as it does for one
// that has expired. A login or a keep-alive stream is never refused for that.
func (s *Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	isLogin := c.Is(pb.Auth_Authenticate_FullMethodName)
	vital := isLogin || c.Method.Has(call.Vital)
	switch err := s.learn(ctx, c, vital); {
	case err == nil, vital:
	case !upstream.Denied(err):
		return nil, upstream.ErrUnreachable
	case s.Attach:
		authtoken.Put(c.Stream.Metadata(), upstream.InvalidToken)
		c.Caller.Credential = upstream.ByToken(upstream.InvalidToken)
	}

	reply, err := next(ctx, c)
	if err != nil || !isLogin || !s.Attach {
		return reply, err
	}
	var resp pb.AuthenticateResponse
	return reply, reply.Edit(&resp, func() error {
		if !upstream.ByToken(resp.Token).HasJWT() {
			resp.Token = authtoken.WithName(resp.Token, c.LoginUser())
		}
		return nil
	})
}

// learn moves the call to its user's account, unless it is there already or has no simple token.
func (s *Stage) learn(ctx context.Context, c *call.Call, briefly bool) error {
	who, bearer := c.Caller.Credential, c.Caller.Bearer()
	if who.Token() == "" || who.HasJWT() || c.Account.Name() != bearer {
		return nil
	}
	if who.Claims() == "" || !s.Clients.MayDoubt(bearer) {
		return rpctypes.ErrGRPCInvalidAuthToken
	}
	checked := s.checks.DoChan(authtoken.WithName(who.Token(), who.Claims()), func() (any, error) {
		return nil, contain.Do(func() error { return s.check(who, bearer) })
	})
	if briefly {
		var cancel context.CancelFunc
		ctx, cancel = wake.Briefly(ctx, vitalWait)
		defer cancel()
	}
	select {
	case result := <-checked:
		if user, known := s.Clients.Logins.Find(who.Token()); known {
			c.Account = c.Account.Reopen(user, c.Caller.Entrance)
			s.Named(c.HTTP, user)
		}
		return result.Err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// check takes the word of a user with the root role, who may look up any other. It could as well set
// that one's password.
func (s *Stage) check(who upstream.Credential, bearer account.Name) error {
	ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
	defer cancel()
	// With auth off anybody may look up anybody, and no token counts.
	if s.Auth(ctx, authLife) == upstream.AuthOff {
		return nil
	}
	_, err := s.AsCaller.UserGet(who.On(ctx), &pb.AuthUserGetRequest{Name: who.Claims()})
	if upstream.Denied(err) || upstream.Is(err, rpctypes.ErrGRPCUserNotFound) {
		s.Clients.Doubted(bearer)
		return rpctypes.ErrGRPCInvalidAuthToken
	}
	if err == nil && s.Auth(ctx, 0) == upstream.AuthOn {
		s.Clients.Logins.Add(who.Token(), account.NameOf(account.User, who.Claims()))
	}
	return err
}
