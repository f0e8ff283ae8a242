// Package count ties each call to its client's account, and counts its end.
//
// A client's name never comes from its own word, or one could use up another's allowance. So the
// user in a JWT from elsewhere counts only once etcd has accepted that token.
//
// Some handlers need the name before the call, and etcd is asked first. On others, a call that
// acts on keys spares etcd that question: it starts under the name that it would have without the
// token, and etcd's answer to the call itself shows whether the token is good.
package count

import (
	"context"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// Tokens tells whose a JWT is, if etcd accepts it.
type Tokens interface {
	// UserOf asks etcd whether the token may read a range, or any if key is empty.
	UserOf(ctx context.Context, token string, key, end []byte) (user string, accepted bool)
	// UserIfAccepted goes by the outcome of a call with the token.
	UserIfAccepted(token string, outcome error) (user string, accepted bool)
}

// Options are what the stage needs.
type Options struct {
	Clients *account.Book
	Tokens  Tokens
	// Reserves reports whether a caller will be anonymous after all, as its certificate names a user
	// that no wildcard may stand for.
	Reserves func(ctx context.Context, who upstream.Credential, method string) bool
	// NameFirst is for a handler whose later stages go by the name.
	NameFirst bool
	// Named is told who a request's client is, and Finished of each call's end.
	Named    func(*http.Request, account.Name)
	Finished func(method string, code codes.Code)
}

// Stage is first, as every other may use the call's Account.
type Stage struct {
	Options
	// countEnd has a function for each method, so that a stream keeps none of its own.
	countEnd map[*call.Method]func(*status.Status)
}

// New returns the stage.
func New(opts Options) *Stage {
	s := &Stage{Options: opts, countEnd: map[*call.Method]func(*status.Status){}}
	for _, m := range call.All {
		s.countEnd[m] = func(st *status.Status) { opts.Finished(m.Name, st.Code()) }
	}
	return s
}

// Concerns takes every method.
func (*Stage) Concerns(*call.Method) bool { return true }

// Handle opens the account.
func (s *Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	c.Stream.Defer(s.countEnd[c.Method])
	name, unproven := s.nameOf(ctx, c)
	c.Account = s.Clients.Open(c.Stream, name, c.Caller.Entrance, kindOf(c.Method))
	s.Named(c.HTTP, name)
	if unproven == nil {
		return next(ctx, c)
	}
	if c.Method.Shape == call.Duplex {
		c.AlsoOnWatch(unproven.proveByWatch)
		return next(ctx, c)
	}
	reply, err := next(ctx, c)
	// Unless etcd has judged the caller, a stage's refusal would pass for its acceptance of the token.
	if err == nil || c.Sent {
		unproven.learn(s.Tokens.UserIfAccepted(unproven.token, err))
	}
	return reply, err
}

func kindOf(m *call.Method) (kind account.Kind) {
	if m.Shape != call.Unary {
		kind |= account.Lasting | account.Streaming
	}
	if m.Has(call.Waits) {
		kind |= account.Lasting
	}
	if m.Has(call.Vital) {
		kind |= account.Exempt
	}
	return kind
}

// nameOf says who a caller is. It also returns the caller's JWT if that is left to the call to prove.
func (s *Stage) nameOf(ctx context.Context, c *call.Call) (_ account.Name, unproven *claim) {
	who := c.Caller.Credential
	if who.User() != "" && !s.Reserves(ctx, who, c.Stream.Method()) {
		return account.NameOf(account.User, who.User()), nil
	}
	if who.Token() != "" {
		if user, known := s.Clients.Logins.Find(who.Token()); known {
			return user, nil
		}
	}
	bearer := c.Caller.Bearer()
	if !who.HasJWT() || !s.Clients.MayDoubt(bearer) {
		return bearer, nil
	}
	jwt := &claim{stage: s, stream: c.Stream, token: who.Token(), bearer: bearer, by: c.Caller.Entrance}
	if c.Method.Has(call.Keys) && !s.NameFirst {
		return bearer, jwt
	}
	if user, ok := jwt.ask(nil, nil); ok {
		return user, nil
	}
	return bearer, nil
}

// A claim is a JWT that etcd is not known to accept.
type claim struct {
	stage  *Stage
	stream *rpc.Stream
	token  string
	// bearer is the client's name without the token.
	bearer account.Name
	by     account.Entrance
	asked  bool
}

func (c *claim) ask(key, end []byte) (account.Name, bool) {
	return c.learn(c.stage.Tokens.UserOf(c.stream.Context(), c.token, key, end))
}

func (c *claim) learn(user string, accepted bool) (account.Name, bool) {
	name := account.NameOf(account.User, user)
	if accepted {
		c.stage.Clients.Logins.Add(c.token, name)
	} else {
		c.stage.Clients.Doubted(c.bearer)
	}
	return name, accepted
}

// proveByWatch moves a watch stream to its user's account, before anything is sent on it. The
// question is the one that its first watch would ask anyway.
func (c *claim) proveByWatch(key, end []byte) {
	if c.asked {
		return
	}
	c.asked = true
	if user, ok := c.ask(key, end); ok {
		account.Of(c.stream).Reopen(user, c.by)
	}
}
