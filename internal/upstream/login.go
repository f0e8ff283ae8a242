package upstream

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// refusalLife is how long a refused password is not sent again to that address. Each
// try costs etcd a bcrypt.
const refusalLife = time.Second

// loginTimeout is for an etcd that is short of CPU.
const loginTimeout = 30 * time.Second

// A turn is full while a login is under way.
type turn chan struct{}

// take waits for the turn and runs logIn, which it leaves running if ctx ends. etcd would finish
// the bcrypt anyway, and one that is overloaded would only get further behind with each new try.
func (t turn) take(ctx context.Context, logIn func(context.Context) error) error {
	select {
	case t <- struct{}{}:
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
	done := make(chan error, 1)
	contain.Go(func() {
		defer func() { <-t }()
		lasting, cancel := context.WithTimeout(context.WithoutCancel(ctx), loginTimeout)
		defer cancel()
		done <- contain.Do(func() error { return logIn(lasting) })
	})
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// A login is the proxy's own credential, and the token that it has bought.
type login struct {
	user, password string
	token          atomic.Pointer[string]

	mu sync.Mutex
	// turns is by member ID. All the connections to a member share one, since a slow member is
	// dialled again and again. With one for all members, a frozen one could hold up the others.
	turns map[uint64]turn
}

func (l *login) turnAt(member uint64) turn {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.turns == nil {
		l.turns = map[uint64]turn{}
	}
	if l.turns[member] == nil {
		l.turns[member] = make(turn, 1)
	}
	return l.turns[member]
}

// forgetToken has new connections and identities log in again, when the cluster may have been
// restored. etcd does not refuse a simple token from a raft index that it has not reached, but
// waits for that index. It needs u.mu.
func (u *Upstream) forgetToken() {
	u.login, u.sessions = &login{user: u.cfg.Username, password: u.cfg.Password}, map[Identity]*session{}
}

// An ownConn makes calls as the proxy itself, and logs in when etcd asks.
type ownConn struct {
	*login
	client *grpc.ClientConn
	// refusedAt is its address's.
	refusedAt *atomic.Pointer[time.Time]
	// allowed is whether the password and the token may go on this connection.
	allowed atomic.Bool
	// member is the ID of the member that answers on it.
	member atomic.Uint64
	// loggingIn is whether closing it would lose a login that etcd is working on.
	loggingIn atomic.Bool
}

func newOwnConn(client *grpc.ClientConn, l *login, a *address) *ownConn {
	return &ownConn{login: l, client: client, refusedAt: &a.refusedAt}
}

// answeredBy says which member is at the other end, and whether it may have the credential.
func (c *ownConn) answeredBy(member uint64, allowed bool) {
	c.member.Store(member)
	c.allowed.Store(allowed)
}

func (c *ownConn) currentToken() *string {
	if !c.allowed.Load() {
		return nil
	}
	return c.token.Load()
}

func (c *ownConn) Invoke(ctx context.Context, method string, req, resp any, opts ...grpc.CallOption) error {
	for retries := 2; ; retries-- {
		token := c.currentToken()
		err := c.client.Invoke(asProxy(ctx, token), method, req, resp, opts...)
		// A certificate's name can turn "no token" into "permission denied".
		loginHelps := Stale(err) || token == nil && Denied(err)
		if !loginHelps || c.user == "" || !c.allowed.Load() || retries == 0 {
			return err
		}
		if err := c.renew(ctx, token); err != nil {
			return err
		}
	}
}

// NewStream uses the token that the last unary call left.
func (c *ownConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.client.NewStream(asProxy(ctx, c.currentToken()), desc, method, opts...)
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
func asProxy(ctx context.Context, token *string) context.Context {
	md := metadata.MD{}
	if ctx.Value(withoutLeaderKey{}) == nil {
		md[rpctypes.MetadataRequireLeaderKey] = []string{rpctypes.MetadataHasLeader}
	}
	if token != nil {
		md[rpctypes.TokenFieldNameGRPC] = []string{*token}
	}
	return metadata.NewOutgoingContext(context.WithValue(ctx, ownCallKey{}, true), md)
}

func (c *ownConn) renew(ctx context.Context, expired *string) error {
	return c.turnAt(c.member.Load()).take(ctx, func(ctx context.Context) error { return c.replaceToken(ctx, expired) })
}

func (c *ownConn) replaceToken(ctx context.Context, expired *string) error {
	if c.token.Load() != expired {
		return nil
	}
	if at := c.refusedAt.Load(); at != nil && time.Since(*at) < refusalLife {
		return rpctypes.ErrGRPCAuthFailed
	}
	token, err := c.logIn(ctx)
	switch {
	case err == nil:
		c.token.Store(&token)
	case Is(err, rpctypes.ErrGRPCAuthNotEnabled):
		c.token.Store(nil)
		return nil
	case Is(err, rpctypes.ErrGRPCAuthFailed):
		c.refusedAt.Store(new(time.Now()))
	}
	return err
}

// logIn is the only place from which the proxy's own password is sent.
func (c *ownConn) logIn(ctx context.Context) (token string, err error) {
	if !c.allowed.Load() {
		return "", ErrUnreachable
	}
	c.loggingIn.Store(true)
	defer c.loggingIn.Store(false)
	resp, err := pb.NewAuthClient(c.client).Authenticate(asProxy(ctx, nil), &pb.AuthenticateRequest{Name: c.user, Password: c.password})
	return resp.GetToken(), err
}
