package upstream

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// An actor is as whom a call is made: by the connection's certificate, by a login that the proxy
// keeps, or by whatever token the call has.
type actor struct {
	pool poolKey
	// login is nil unless the proxy gets the call's token.
	login *Identity
}

// actorOf also returns the context with which to make the call.
func (c caller) actorOf(ctx context.Context, method string, stream bool) (context.Context, actor, error) {
	shared := poolKey{class: c.classOf(method, stream)}
	id, hasIdentity := identityOf(ctx)
	switch {
	case !hasIdentity, c.own, method == pb.Auth_Authenticate_FullMethodName:
		return ctx, actor{pool: shared}, nil
	case id.Issuer == Issuer{}:
		return ctx, actor{pool: shared, login: new(id)}, nil
	}
	ctx = withOnlyToken(ctx, "")
	certified := poolKey{class: shared.class, identity: id}
	reserved, err := c.up.reserved(ctx, certified, administers(method))
	if reserved {
		return ctx, actor{pool: shared}, err
	}
	return ctx, actor{pool: certified}, err
}

// invokeAsCaller has invoke make a unary call, with the context and on the pool that give it the
// rights of the caller in ctx.
func (c caller) invokeAsCaller(ctx context.Context, method string, req any, invoke func(context.Context, poolKey) error) error {
	ctx, who, err := c.actorOf(ctx, method, false)
	if err != nil {
		return err
	}
	if who.login == nil {
		return invoke(ctx, who.pool)
	}
	withToken := func(ctx context.Context) error { return invoke(ctx, who.pool) }
	if repeatable(method, req) {
		return c.up.invokeAs(ctx, *who.login, withToken)
	}
	return c.up.onceAs(ctx, *who.login, withToken)
}

// streamAsCaller is invokeAsCaller for a stream.
func (c caller) streamAsCaller(ctx context.Context, desc *grpc.StreamDesc, method string, open func(context.Context, poolKey) (grpc.ClientStream, error)) (grpc.ClientStream, error) {
	ctx, who, err := c.actorOf(ctx, method, true)
	switch {
	case err != nil:
		return nil, err
	case who.login != nil:
		// A stream cannot simply be made again, and Observe does not even tell of a stale token, but
		// ends as if it had nothing to say.
		var stream grpc.ClientStream
		err := c.up.onceAs(ctx, *who.login, func(ctx context.Context) (err error) {
			stream, err = open(ctx, who.pool)
			return err
		})
		return stream, err
	case who.pool.identity.ByWildcard && desc.ClientStreams:
		ctx, end := context.WithCancelCause(ctx)
		stream, err := open(ctx, who.pool)
		if err != nil {
			end(nil)
			return nil, err
		}
		reserved := func() (bool, error) { return c.up.reserved(ctx, who.pool, administers(method)) }
		return wildcardStream{ClientStream: stream, reserved: reserved, ctx: ctx, end: end}, nil
	}
	return open(ctx, who.pool)
}
