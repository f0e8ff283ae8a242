// Package quota bounds the live keys and values of a namespace.
//
// The mirror knows their size, but hears of a write only after etcd has made it. So a ledger keeps
// each write until the mirror has it, or it can no longer happen. The invariant is this: if every
// key counts with the largest size that it has, or that a write in the ledger would give it, the
// sum is within the quota. A stored byte therefore counts once, even while its write is still in
// the ledger.
package quota

import (
	"cmp"
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// settleWait bounds the wait for other writes that are in the way.
const settleWait = time.Second

var errNoUsage = status.Error(codes.Unavailable, "etcd_proxy: the quota cannot be checked until the mirror is ready")

// A Mirror is the proxy's copy of the keyspace.
type Mirror interface {
	Gauge(ctx context.Context, prefix string) (mirror.Gauge, error)
	// Latest waits a moment for every write that a client has been told of.
	Latest(context.Context) (*mirror.Store, error)
	// Sync waits for every write that was complete before the call.
	Sync(context.Context) error
}

// Stage goes by the call's Namespace.
type Stage struct {
	Limit  int64
	Ledger *Ledger
	Mirror Mirror
	// Try asks etcd whether a caller may read a range.
	Try func(ctx context.Context, who upstream.Credential, key, end []byte) error
}

// Concerns takes the methods that can store keys, all of which take a lease.
func (Stage) Concerns(m *call.Method) bool { return m.Has(call.TakesLease) && m.Shape == call.Unary }

// Handle refuses with etcd's own "database space exceeded".
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	w := writeOf(c.Message)
	if w.size == 0 {
		return next(ctx, c)
	}
	if err := s.reserve(ctx, c, w); err != nil {
		return nil, err
	}
	settle := s.Ledger.doubt
	defer func() { settle(w) }()
	reply, err := next(ctx, c)
	switch {
	case err != nil && !s.mayStore(ctx, c, err):
		settle = s.Ledger.drop
	case err == nil && s.inReply(ctx, c):
		settle = func(w *write) { s.Ledger.made(w, reply.Revision) }
	}
	return reply, err
}

// mayStore is for a call that has failed. One that waits for a lock ends as soon as its caller leaves,
// even before etcd can refuse it, and who has not logged in must not hold room that way.
func (s Stage) mayStore(ctx context.Context, c *call.Call, failure error) bool {
	if !c.MayHaveRun(failure) {
		return false
	}
	if !c.Method.Has(call.Waits) {
		return true
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), settleWait)
	defer cancel()
	return s.unauthenticated(ctx, c) == nil
}

// inReply reports whether a mirror that has the reply's revision has the write. A leader that
// campaigns again stores its value in a later one, so then the mirror is waited for.
func (s Stage) inReply(ctx context.Context, c *call.Call) bool {
	if !c.Is(v3electionpb.Election_Campaign_FullMethodName) {
		return true
	}
	ctx, cancel := wake.Briefly(ctx, settleWait)
	defer cancel()
	return s.Mirror.Sync(ctx) == nil
}

// reserve enters a write in the ledger. One that fits waits for nothing. One that does not is judged
// again when the mirror has caught up, and for a moment whenever another write ends.
func (s Stage) reserve(ctx context.Context, c *call.Call, w *write) error {
	err := s.try(ctx, c, w)
	if err == nil {
		return nil
	}
	patience, cancel := wake.Briefly(ctx, settleWait)
	defer cancel()
	for waiting := true; waiting; {
		ended := s.Ledger.ended.Next()
		_, _ = s.Mirror.Latest(ctx) // try finds it if there is no store.
		err = s.try(ctx, c, w)
		if !errors.Is(err, errUnderWay) {
			break
		}
		select {
		case <-ended:
		case <-patience.Done():
			waiting = false
		}
	}
	if errors.Is(err, errFull) || errors.Is(err, errUnderWay) {
		c.Account.RefuseForQuota()
		err = rpctypes.ErrGRPCNoSpace
	}
	if err == nil || errors.Is(err, errNoUsage) {
		return err
	}
	return cmp.Or(s.unauthenticated(ctx, c), err)
}

func (s Stage) try(ctx context.Context, c *call.Call, w *write) error {
	gauge, err := s.Mirror.Gauge(ctx, string(c.Namespace))
	if err != nil {
		return errNoUsage
	}
	return s.Ledger.enter(w, s.Limit, gauge)
}

// unauthenticated returns etcd's refusal of a caller that has not logged in, or nil. Which of its
// writes fit would tell such a caller the sizes of keys.
func (s Stage) unauthenticated(ctx context.Context, c *call.Call) error {
	if err := s.Try(ctx, c.Caller.Credential, []byte(c.Namespace), nil); upstream.Stale(err) {
		return err
	}
	return nil
}
