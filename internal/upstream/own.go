package upstream

import (
	"context"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
)

// An ownConn makes calls on one connection as the proxy itself, and logs in when etcd asks.
type ownConn struct {
	*login
	client grpc.ClientConnInterface
	// refusedAt is its address's.
	refusedAt *atomic.Pointer[time.Time]
	// allowed is whether the password and the token may go on this connection.
	allowed atomic.Bool
	// member is the ID of the member that answers on it.
	member atomic.Uint64
	// loggingIn is whether closing it would lose a login that etcd is working on.
	loggingIn atomic.Bool
}

func newOwnConn(client grpc.ClientConnInterface, l *login, a *address) *ownConn {
	return &ownConn{login: l, client: client, refusedAt: &a.refusedAt}
}

// answeredBy says which member is at the other end, and whether it may have the credential.
func (c *ownConn) answeredBy(member uint64, allowed bool) {
	c.member.Store(member)
	c.allowed.Store(allowed)
}

func (c *ownConn) currentToken() *token {
	if !c.allowed.Load() {
		return nil
	}
	return c.token.Load()
}

func (c *ownConn) Invoke(ctx context.Context, method string, req, resp any, opts ...grpc.CallOption) error {
	for retries := 2; ; retries-- {
		sent := c.currentToken()
		err := c.client.Invoke(asProxy(ctx, sent), method, req, resp, opts...)
		// A certificate's name can turn "no token" into "permission denied".
		loginHelps := Stale(err) || !sent.issued() && Denied(err)
		mayLogIn := c.user != "" && c.allowed.Load()
		if !loginHelps || !mayLogIn || retries == 0 {
			return err
		}
		if err := c.replaceToken(ctx, sent); err != nil {
			return err
		}
	}
}

// NewStream uses the token that the last unary call left.
func (c *ownConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.client.NewStream(asProxy(ctx, c.currentToken()), desc, method, opts...)
}

func (c *ownConn) replaceToken(ctx context.Context, old *token) error {
	_, err := c.renew(ctx, old, loginRoute{c.member.Load(), c.refusedAt, c.logIn})
	return err
}

func (c *ownConn) logIn(ctx context.Context) (*token, error) {
	if !c.allowed.Load() {
		return nil, ErrUnreachable
	}
	c.loggingIn.Store(true)
	defer c.loggingIn.Store(false)
	return c.authenticate(ctx, c.client)
}

// ownCallKey marks the context of a call that may act under the name in the proxy's
// certificate.
type ownCallKey struct{}

type withoutLeaderKey struct{}

// withoutLeader marks an own call as one that does not require a leader.
func withoutLeader(ctx context.Context) context.Context {
	return context.WithValue(ctx, withoutLeaderKey{}, true)
}

// asProxy replaces the metadata of ctx, which may be a caller's.
func asProxy(ctx context.Context, t *token) context.Context {
	md := metadata.MD{}
	if ctx.Value(withoutLeaderKey{}) == nil {
		md[rpctypes.MetadataRequireLeaderKey] = []string{rpctypes.MetadataHasLeader}
	}
	if t.issued() {
		authtoken.Put(md, t.text)
	}
	return metadata.NewOutgoingContext(context.WithValue(ctx, ownCallKey{}, true), md)
}
