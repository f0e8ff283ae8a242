// Package limit charges each call to its client's allowance, and refuses those that it lacks.
package limit

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

var errTooMany = rpctypes.ErrGRPCRequestTooManyRequests

// Stage goes by the policy of the call's Entrance.
type Stage struct {
	Clients *account.Book
	// InUse reports whether a lease was granted or renewed here, and Mirrored returns a key's row, if
	// the mirror has that.
	InUse    func(lease int64) bool
	Mirrored func(ctx context.Context, key []byte) *mvccpb.KeyValue
	// AsCaller makes calls with the credential in their context.
	AsCaller grpc.ClientConnInterface

	attempts attempts
}

// Concerns takes every method that may be limited.
func (*Stage) Concerns(m *call.Method) bool { return !m.Has(call.Vital) }

// Handle refuses with etcd's own "too many requests".
func (s *Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if c.Is(pb.Auth_Authenticate_FullMethodName) {
		return logIn(ctx, c, next)
	}
	var spared attempt
	holdBack, ok := c.Account.Admit(c.Writes, func() bool {
		spared = attempt{c.Account.Name(), releaseOf(c.Message)}
		return spared.lease != 0 && s.exists(ctx, c, spared.release) && s.attempts.begin(spared)
	})
	if !ok {
		return nil, refuse(ctx, c, wake.Allowance(ctx, holdBack))
	}
	reply, err := next(ctx, c)
	if err == nil && spared.lease != 0 {
		s.attempts.succeed(spared)
	}
	return reply, err
}

// logIn also counts a login that is given up, as a guesser may learn from how long it took until then.
func logIn(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if holdBack, ok := c.Account.AdmitLogin(); !ok {
		return nil, refuse(ctx, c, wake.Allowance(ctx, holdBack))
	}
	reply, err := next(ctx, c)
	if upstream.Is(err, rpctypes.ErrGRPCAuthFailed) || err != nil && ctx.Err() != nil {
		c.Account.LoginFailed()
	}
	return reply, err
}

// Guesses looks at a login again as it leaves for etcd. Any number may have been let in to wait for
// their turn before the first one failed.
type Guesses struct{}

// Concerns takes Authenticate.
func (Guesses) Concerns(m *call.Method) bool { return m.Path == pb.Auth_Authenticate_FullMethodName }

// Handle holds no refusal back, as the login has a turn that others wait for.
func (Guesses) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if _, ok := c.Account.AdmitLogin(); !ok {
		return nil, errTooMany
	}
	return next(ctx, c)
}

// refuse ends a call after holdBack, which keeps a client that retries in a loop from keeping the
// proxy busy.
func refuse(ctx context.Context, c *call.Call, holdBack time.Duration) error {
	switch stream := c.Stream; {
	case holdBack <= 0 || !c.Small(): // A large request would keep others from its room.
	case c.Method.Shape == call.Duplex:
		// Streams open in turns, and this one must not keep its turn.
		stream.Consume(discard{})
		contain.After(holdBack, func() { stream.Abort(errTooMany) })
		return nil
	default:
		wake.Sleep(ctx, holdBack)
	}
	return errTooMany
}

// discard consumes a stream that is about to be refused.
type discard struct{}

func (discard) Receive([]byte) error { return nil }
func (discard) Drained(bool)         {}
func (discard) Close(error)          {}
