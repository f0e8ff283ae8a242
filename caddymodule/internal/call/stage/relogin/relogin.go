// Package relogin spares etcd the bcrypt of a repeated login, and has the other logins take turns.
//
// etcd stays the only judge. A repeated login gets the token that etcd gave before, but only once
// etcd has shown, after that login's arrival, that it still takes the token. A change of password or
// the end of a user ends its tokens, so that is as good as asking for a new one.
package relogin

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// loginTimeout bounds a login at etcd, which goes on if its caller leaves.
const loginTimeout = 30 * time.Second

// State is what all of a cluster's handlers share, across reloads too. The zero value is ready.
type State struct {
	tokens  tokens
	guesses guesses
	queue   queue
	history history
	// authOff is what etcd said to the last login. The next one is then spared the question for its era.
	authOff atomic.Bool
}

// Stage passes a login on only when it is its turn.
type Stage struct {
	*State
	Etcd Etcd
	// Reuse is how long after a login its token may be given again. At 0 it never is.
	Reuse time.Duration
}

// Concerns takes Authenticate.
func (Stage) Concerns(m *call.Method) bool { return m.Path == pb.Auth_Authenticate_FullMethodName }

// Handle looks for a token on arrival, and again if one comes while the login waits. So of many equal
// logins that wait together, only the first few get to etcd.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	request, err := c.Encode()
	if err != nil {
		return nil, err
	}
	l := login{digest: digestOf(request), user: c.LoginName(), source: c.Caller.Bearer(), caller: c.Account.Name(), arrived: time.Now()}
	l.suspicion = s.guesses.arrive(l, s.tokens.find(l.digest) == nil)
	for {
		tried := s.usable(l)
		if tried != nil {
			if header := s.confirm(ctx, tried, l.arrived); header != nil {
				s.guesses.succeed(l, tried.took)
				return call.Paged(c.Method, call.Page(&pb.AuthenticateResponse{Header: header, Token: tried.text})), nil
			}
		}
		hasNewToken := func() bool {
			kept := s.usable(l)
			return kept != nil && kept != tried
		}
		hasTurn, err := s.queue.enter(ctx, l, s.guesses.known(l), hasNewToken)
		if err != nil {
			return nil, err
		}
		if hasTurn {
			return s.logIn(ctx, c, l, next)
		}
	}
}

// usable returns the token that a login may be answered with, or nil.
func (s Stage) usable(l login) *token {
	kept := s.tokens.find(l.digest)
	if kept == nil || time.Since(kept.askedAt) >= s.Reuse || s.guesses.suspect(l) {
		return nil
	}
	return kept
}

// logIn has etcd judge a login whose turn it is. The turn lasts until etcd answers, as etcd goes on
// with its bcrypt whatever the caller does.
func (s Stage) logIn(ctx context.Context, c *call.Call, l login, next call.Handler) (*call.Reply, error) {
	defer s.queue.leave()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), loginTimeout)
	defer cancel()

	var in era
	if s.Reuse > 0 && !s.authOff.Load() {
		in = s.history.since(ctx, s.Etcd, time.Now())
	}
	askedAt := time.Now()
	reply, err := next(ctx, c)
	authOff := upstream.Is(err, rpctypes.ErrGRPCAuthNotEnabled)
	s.authOff.Store(authOff)
	s.queue.adapt(time.Since(askedAt), err != nil && !authOff)
	var resp pb.AuthenticateResponse
	if err == nil && s.Reuse > 0 && reply.Decode(&resp) == nil {
		made := newToken(l.digest, &resp, askedAt, in)
		s.guesses.succeed(l, made.took)
		s.tokens.keep(made, s.Reuse)
		s.queue.excuse(l.digest)
	}
	return reply, err
}
