// Package authz asks etcd whether a caller may read a range. The proxy holds no
// users or roles, so it cannot come to disagree with etcd about them.
//
// A question costs etcd about three times what a watch does, so a caller with many ranges must not
// need one for each; see search.go. What the Authorizer remembers only ever saves a question: a refusal
// always comes from etcd, for the very range that was asked for.
package authz

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// lifetime is how long a yes is used, counted from before the question.
	lifetime = time.Second
	// maxWaits is how often a caller waits for the questions of others, before it asks its own.
	maxWaits = 8

	// askTimeout bounds a question that etcd holds, as it does for a simple token from
	// a raft index that it has not reached.
	askTimeout = 5 * time.Second
	minRetry   = 50 * time.Millisecond
	maxRetry   = 500 * time.Millisecond
)

// An Authorizer is safe for concurrent use.
type Authorizer struct {
	up     *upstream.Upstream
	logins *account.Logins
	// vouching shares the question about a JWT among its callers.
	vouching singleflight.Group
	tracking wake.Bell

	// mu guards memory, and the readers and grants in it.
	mu     sync.RWMutex
	memory memory
}

// New returns an Authorizer that asks up. logins tells whose some tokens are.
func New(up *upstream.Upstream, logins *account.Logins) *Authorizer {
	return &Authorizer{up: up, logins: logins, tracking: wake.NewBell()}
}

// Forget drops every answer.
func (a *Authorizer) Forget() {
	a.locked(func() { a.memory = memory{} })
	a.up.ForgetAuthOff()
	a.up.ForgetRoles()
}

func (a *Authorizer) locked(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
}

// KnownSince reports, without asking, whether who is known to be allowed the range, by a question
// that was sent at since or later.
func (a *Authorizer) KnownSince(who upstream.Credential, key, end []byte, since time.Time) bool {
	a.mu.RLock()
	defer a.mu.RUnlock()
	r := a.memory.find(who)
	return r != nil && r.covering(key, end).fresh(since)
}

// Check returns nil if who may read the range, and otherwise an error for which
// upstream.Denied holds. While etcd cannot be asked it waits until ctx ends, because
// clients take a refusal as final. It goes by a question that is sent at since, or later.
func (a *Authorizer) Check(ctx context.Context, who upstream.Credential, key, end []byte, since time.Time) error {
	for retry := wake.NewBackoff(minRetry, maxRetry); ; {
		err := a.TrySince(ctx, who, key, end, since)
		if err == nil || upstream.Denied(err) {
			return err
		}
		// A range that is too large to ask about, or a config that is wrong, would be retried forever.
		if code := status.Code(err); code == codes.ResourceExhausted || code == codes.FailedPrecondition {
			return err
		}
		if !retry.Sleep(ctx) {
			return context.Cause(ctx)
		}
	}
}

// Try is Check with one attempt, by any answer that is still in use.
func (a *Authorizer) Try(ctx context.Context, who upstream.Credential, key, end []byte) error {
	return a.TrySince(ctx, who, key, end, time.Time{})
}

// TrySince is Check with one attempt.
func (a *Authorizer) TrySince(ctx context.Context, who upstream.Credential, key, end []byte, since time.Time) error {
	// etcd does not count an inverted range as a part of any other.
	if keyspace.Inverted(key, end) {
		return a.ask(ctx, who, span{string(key), string(end)})
	}
	for patience := maxWaits; ; patience-- {
		var next step
		a.locked(func() { next = a.plan(who, key, end, since, patience > 0) })
		switch {
		case next.wait != nil:
			select {
			case <-next.wait:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		case next.search:
			a.search(ctx, who, next.reader, sharedPrefix(key, end))
		case next.ask == nil:
			return nil
		default:
			err := a.confirm(ctx, who, next.reader, next.ask)
			if !upstream.Denied(err) || next.ask.is(key, end) {
				return err
			}
		}
	}
}

// A step is what Try does next. If it is none of these, the range is allowed.
type step struct {
	wait   <-chan struct{}
	reader *reader
	ask    *grant
	search bool
}

// plan needs the lock.
func (a *Authorizer) plan(who upstream.Credential, key, end []byte, since time.Time, patient bool) step {
	r := a.memory.keep(who)
	g := r.covering(key, end)
	switch {
	case g.fresh(since):
		return step{}
	case g != nil && g.asking == nil && patient:
		g.asking = make(chan struct{})
		return step{reader: r, ask: g}
	case g != nil && patient:
		return step{wait: g.asking}
	case r.searching != nil && patient:
		return step{wait: r.searching}
	case r.searchIsDue() && patient:
		r.searching = make(chan struct{})
		return step{reader: r, search: true}
	}
	r.unknown++
	g = &grant{span: span{string(key), string(end)}, asking: make(chan struct{})}
	a.memory.charge(r.addExact(g.span, g))
	return step{reader: r, ask: g}
}

// confirm asks about a grant that the caller has marked as being asked about.
func (a *Authorizer) confirm(ctx context.Context, who upstream.Credential, r *reader, g *grant) (err error) {
	expires := time.Now().Add(lifetime)
	err = contain.Do(func() error {
		if g.batch != nil {
			return a.askTogether(ctx, who, g.batch)
		}
		return a.ask(ctx, who, g.span)
	})
	a.locked(func() {
		if err == nil {
			g.expires, a.memory.answeredAt = expires, time.Now()
		} else if upstream.Denied(err) {
			r.remove(g)
			a.noteRefusal(who, g.span, err)
		}
		close(g.asking)
		g.asking = nil
	})
	return err
}

// ask reads the range at a revision that cannot exist. etcd checks permission
// first, so "future revision" means yes, and no key is touched.
func (a *Authorizer) ask(ctx context.Context, who upstream.Credential, s span) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	return a.Ask(ctx, who, s.question())
}

func (s span) question() *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(s.key), RangeEnd: []byte(s.end), Revision: upstream.ImpossibleRevision, Serializable: true, CountOnly: true}
}

// askTogether is ask for several ranges, and denies all if any is not allowed. etcd checks permission
// for both branches of a transaction, so the reads are in the one that does not run.
func (a *Authorizer) askTogether(ctx context.Context, who upstream.Credential, spans []span) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	txn := new(pb.TxnRequest)
	for _, s := range spans {
		txn.Failure = append(txn.Failure, &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: s.question()}})
	}
	_, err := pb.NewKVClient(a.up.Callers()).Txn(who.On(ctx), txn)
	// After these, a question about one range can still be answered.
	if upstream.Is(err, rpctypes.ErrGRPCTooManyOps, rpctypes.ErrGRPCAuthOldRevision) || status.Code(err) == codes.ResourceExhausted {
		return rpctypes.ErrGRPCPermissionDenied
	}
	return err
}

// Ask returns nil if etcd allows who a read, which may be at upstream.ImpossibleRevision. It uses
// no earlier answer, and does not keep this one.
func (a *Authorizer) Ask(ctx context.Context, who upstream.Credential, question *pb.RangeRequest) error {
	for {
		switch _, err := pb.NewKVClient(a.up.Callers()).Range(who.On(ctx), question); {
		case upstream.Is(err, rpctypes.ErrGRPCFutureRev):
			return nil
		case upstream.Is(err, rpctypes.ErrGRPCAuthOldRevision) && !who.HasJWT():
			// Some role changed during the read, which says nothing of this credential.
		default:
			return err
		}
	}
}

// Refusal returns the error that etcd itself gives for a denial, whatever a
// proxy in between made of its code.
func Refusal(denied error) error {
	for _, known := range []error{rpctypes.ErrGRPCInvalidAuthToken, rpctypes.ErrGRPCAuthOldRevision, rpctypes.ErrGRPCUserEmpty} {
		if upstream.Is(denied, known) {
			return known
		}
	}
	return rpctypes.ErrGRPCPermissionDenied
}
