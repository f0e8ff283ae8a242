package upstream

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// callers makes clients' calls. It has no state of its own, and never uses the proxy's credential.
//
// A call goes with whatever token it has. Failing that, it is made as the Identity in its context:
// with a login that the proxy keeps, or on a connection with a certificate in that name.
type callers struct {
	conns  *connections
	logins *logins
	names  *nameChecks
	// short is the pool for logins, and for testing their tokens.
	short grpc.ClientConnInterface
}

// An actor is as whom a call is made.
type actor struct {
	pool poolKey
	// login is nil unless the proxy gets the call's token.
	login *Identity
}

// actorOf also returns the context with which to make the call.
func (c *callers) actorOf(ctx context.Context, method string, stream bool) (context.Context, actor, error) {
	shared := poolKey{class: classOf(method, stream)}
	id, hasIdentity := identityOf(ctx)
	switch {
	case !hasIdentity, method == pb.Auth_Authenticate_FullMethodName:
		return ctx, actor{pool: shared}, nil
	case id.Issuer == Issuer{}:
		return ctx, actor{pool: shared, login: new(id)}, nil
	}
	ctx = withOnlyToken(ctx, "")
	certified := certifiedKey(id, shared.class)
	reserved, err := c.names.reserved(ctx, certified, administers(method))
	if reserved {
		return ctx, actor{pool: shared}, err
	}
	return ctx, actor{pool: certified}, err
}

func (c *callers) Invoke(ctx context.Context, method string, req, resp any, opts ...grpc.CallOption) error {
	return c.invokeOn(ctx, method, req, func(ctx context.Context, key poolKey) error {
		return c.conns.pool(key).Invoke(ctx, method, req, resp, opts...)
	})
}

// invokeOn has invoke make a unary call, with the context and on the pool that give it the
// rights of the caller in ctx.
func (c *callers) invokeOn(ctx context.Context, method string, req any, invoke func(context.Context, poolKey) error) error {
	ctx, who, err := c.actorOf(ctx, method, false)
	if who.login != nil {
		if repeatable(method, req) {
			return c.logins.invokeAs(ctx, *who.login, c.short, func(ctx context.Context) error { return invoke(ctx, who.pool) })
		}
		ctx, err = c.withTestedToken(ctx, *who.login)
	}
	if err != nil {
		return err
	}
	return invoke(ctx, who.pool)
}

func (c *callers) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	ctx, who, err := c.actorOf(ctx, method, true)
	if who.login != nil {
		// A stream cannot simply be made again, and Observe does not even tell of a stale token, but
		// ends as if it had nothing to say.
		ctx, err = c.withTestedToken(ctx, *who.login)
	}
	if err != nil {
		return nil, err
	}
	pool := c.conns.pool(who.pool)
	if !who.pool.identity.ByWildcard || !desc.ClientStreams {
		return pool.NewStream(ctx, desc, method, opts...)
	}
	streaming, end := context.WithCancelCause(ctx)
	stream, err := pool.NewStream(streaming, desc, method, opts...)
	if err != nil {
		end(nil)
		return nil, err
	}
	reserved := func() (bool, error) { return c.names.reserved(streaming, who.pool, administers(method)) }
	return wildcardStream{ClientStream: stream, reserved: reserved, renewed: map[int64]bool{}, ctx: streaming, end: end}, nil
}

// withTestedToken is for a call that must not be repeated. It gives that a token which etcd has just taken.
func (c *callers) withTestedToken(ctx context.Context, id Identity) (tested context.Context, _ error) {
	err := c.logins.invokeAs(ctx, id, c.short, func(ctx context.Context) error {
		tested = ctx
		_, err := pb.NewKVClient(c.short).Range(ctx, cheapestRead())
		if Stale(err) {
			return err
		}
		return nil
	})
	return tested, err
}

// repeatable reports whether a call that etcd has refused for its token can be made again.
//
// etcd judges the token of most calls before it does anything. But the lock and election services
// take several steps, and judge it at each: a Lock can be refused after it has queued a key and
// waited. That key is named after the lease, so a second try with the same lease takes up the place
// of the first. Without a lease, each try is granted one, and would wait behind the first's key.
func repeatable(method string, req any) bool {
	var leased interface {
		proto.Message
		GetLease() int64
	}
	switch method {
	case v3lockpb.Lock_Lock_FullMethodName:
		leased = new(v3lockpb.LockRequest)
	case v3electionpb.Election_Campaign_FullMethodName:
		leased = new(v3electionpb.CampaignRequest)
	default:
		return true
	}
	encoded, isBytes := req.([]byte)
	return isBytes && proto.Unmarshal(encoded, leased) == nil && leased.GetLease() != 0
}
