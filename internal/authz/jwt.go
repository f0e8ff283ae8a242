package authz

import (
	"bytes"
	"context"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// vouchTimeout bounds the wait for etcd's word on a JWT.
const vouchTimeout = 5 * time.Second

// UserOf returns the user that a JWT names, if etcd shows that it has signed it. For that it asks
// whether the token may read a range, or with no key, any.
func (a *Authorizer) UserOf(ctx context.Context, token string, key, end []byte) (user string, accepted bool) {
	if claimsOf(token).Username == "" || a.up.Fault() != nil || !a.authEnabled() {
		return "", false
	}
	if key, end = bytes.Clone(key), bytes.Clone(end); len(key) == 0 {
		key = []byte(keyspace.Lowest)
	}
	answer := a.vouching.DoChan(token, func() (any, error) {
		return nil, contain.Do(func() error { return a.Try(context.Background(), upstream.ByToken(token), key, end) })
	})
	ctx, cancel := wake.Briefly(ctx, vouchTimeout)
	defer cancel()
	select {
	case result := <-answer:
		return a.UserIfAccepted(token, result.Err)
	case <-ctx.Done():
		return "", false
	}
}

// UserIfAccepted is UserOf for a caller that has the outcome of a read or write with the token.
func (a *Authorizer) UserIfAccepted(token string, outcome error) (user string, accepted bool) {
	// etcd judges rights only once it has checked the signature. With auth off it does neither.
	if outcome != nil && !upstream.Is(outcome, rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCAuthOldRevision) {
		return "", false
	}
	user = claimsOf(token).Username
	return user, user != "" && a.authEnabled()
}

type claims struct {
	jwt.RegisteredClaims
	Username string `json:"username"`
}

// claimsOf returns what a token says of itself, which is nothing unless it is a JWT.
func claimsOf(token string) (c claims) {
	if _, _, err := jwt.NewParser().ParseUnverified(token, &c); err != nil {
		return claims{}
	}
	return c
}

func (a *Authorizer) authEnabled() bool {
	ctx, cancel := context.WithTimeout(context.Background(), lifetime)
	defer cancel()
	return a.up.Auth(ctx, lifetime) == upstream.AuthOn
}
