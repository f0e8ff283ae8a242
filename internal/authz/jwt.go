package authz

import (
	"context"
	"sync"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/singleflight"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// vouchTimeout bounds the wait for etcd's word on a JWT.
const vouchTimeout = 2 * time.Second

// vouching is the questions about JWTs that are under way. The zero value is ready.
type vouching struct {
	tokens singleflight.Group

	// mu is held while etcd is asked whether auth is on, and guards the last answer.
	mu      sync.Mutex
	authOn  bool
	expires time.Time
}

// UserOf returns the user that a JWT names, if etcd shows that it has signed it. Anyone can
// write a name into a token, so without etcd's word there is no user.
func (a *Authorizer) UserOf(ctx context.Context, token string) (user string, ok bool) {
	var claims struct {
		jwt.RegisteredClaims
		Username string `json:"username"`
	}
	if _, _, err := jwt.NewParser().ParseUnverified(token, &claims); err != nil || claims.Username == "" || a.up.Fault() != nil {
		return "", false
	}
	verdict := a.vouching.tokens.DoChan(token, func() (any, error) {
		return nil, contain.Do(func() error { return a.vouch(token) })
	})
	ctx, cancel := wake.Briefly(ctx, vouchTimeout)
	defer cancel()
	select {
	case result := <-verdict:
		return claims.Username, result.Err == nil
	case <-ctx.Done():
		return "", false
	}
}

func (a *Authorizer) vouch(token string) error {
	ctx, cancel := context.WithTimeout(context.Background(), vouchTimeout)
	defer cancel()
	// With auth off, etcd does not look at a token.
	if !a.authEnabled(ctx) {
		return rpctypes.ErrGRPCAuthNotEnabled
	}
	// etcd judges rights only once it has checked the signature.
	err := a.ask(ctx, upstream.ByToken(token), span{keyspace.Lowest, ""})
	if upstream.Is(err, rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCAuthOldRevision) {
		return nil
	}
	return err
}

func (a *Authorizer) authEnabled(ctx context.Context) bool {
	v := &a.vouching
	v.mu.Lock()
	defer v.mu.Unlock()
	if time.Now().After(v.expires) {
		v.authOn, v.expires = a.up.AuthEnabled(ctx), time.Now().Add(lifetime)
	}
	return v.authOn
}
