// Package authz asks etcd whether a caller may read a range. The proxy holds no
// users or roles, so it cannot come to disagree with etcd about them.
//
// Whoever may read a range may read every part of it. So once a caller has needed a few
// questions, the Authorizer looks for the shortest prefix of its key that etcd allows it, and
// from then on asks about that prefix alone, once a second while it is in use. What it
// remembers only ever saves a question: a refusal always comes from etcd, for the very range
// that was asked for.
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

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// lifetime is how long a yes is used, counted from before the question.
	lifetime = time.Second
	// searchAfter is how many new ranges a caller must bring to be worth a search. A search
	// takes about as many questions, so a caller with a watch or two is never searched for.
	searchAfter = 4
	// That doubles with each search that finds nothing, up to maxFruitless times.
	maxFruitless = 6

	// askTimeout bounds a question that etcd holds, as it does for a simple token from
	// a raft index that it has not reached.
	askTimeout = 5 * time.Second
	minRetry   = 50 * time.Millisecond
	maxRetry   = 500 * time.Millisecond
)

// An Authorizer is safe for concurrent use.
type Authorizer struct {
	up *upstream.Upstream
	// vouching shares the question about a JWT among its callers.
	vouching singleflight.Group
	tracking wake.Bell

	// mu guards memory, and the readers and grants in it.
	mu     sync.RWMutex
	memory memory
}

// New returns an Authorizer that asks up.
func New(up *upstream.Upstream) *Authorizer { return &Authorizer{up: up, tracking: wake.NewBell()} }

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
	// A caller waits for the questions of others only so often, and then asks its own.
	for patience := 3; ; patience-- {
		var next step
		a.locked(func() { next = a.plan(who, key, end, since, patience > 0) })
		switch {
		case next.wait != nil:
			select {
			case <-next.wait:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		case next.ask == nil:
			return nil
		default:
			err := a.confirm(ctx, who, next.reader, next.ask)
			if next.search {
				a.finishSearch(ctx, who, next.reader, err == nil, sharedPrefix(key, end))
			}
			if !upstream.Denied(err) || next.ask.is(key, end) {
				return err
			}
		}
	}
}

// A step is what Try does next. If it has neither wait nor ask, the range is allowed.
type step struct {
	wait   <-chan struct{}
	reader *reader
	ask    *grant
	// search says that a search is to follow.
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
	}
	next := step{reader: r, ask: &grant{span: span{string(key), string(end)}, asking: make(chan struct{})}}
	a.memory.charge(r.addExact(next.ask))
	if r.unknown++; r.unknown >= searchAfter<<r.fruitless && r.searching == nil {
		r.searching, next.search = make(chan struct{}), true
	}
	return next
}

// confirm asks about a grant that the caller has marked as being asked about.
func (a *Authorizer) confirm(ctx context.Context, who upstream.Credential, r *reader, g *grant) (err error) {
	expires := time.Now().Add(lifetime)
	err = contain.Do(func() error { return a.ask(ctx, who, g.span) })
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

// finishSearch ends the search that plan has begun. It looks for a prefix only if the range
// that it began with was allowed.
func (a *Authorizer) finishSearch(ctx context.Context, who upstream.Credential, r *reader, allowed bool, longest []byte) {
	var found *grant
	defer a.locked(func() {
		if found != nil {
			a.memory.charge(r.addPrefix(found))
			r.fruitless = 0
		} else if allowed {
			r.fruitless = min(r.fruitless+1, maxFruitless)
		}
		close(r.searching)
		r.searching, r.unknown = nil, 0
	})
	if allowed {
		found = a.shortestPrefix(ctx, who, string(longest))
	}
}

// shortestPrefix returns a grant for the shortest prefix of longest that who may read, or nil.
func (a *Authorizer) shortestPrefix(ctx context.Context, who upstream.Credential, longest string) (found *grant) {
	allows := func(length int) bool {
		g := prefixGrant(longest[:length])
		g.expires = time.Now().Add(lifetime)
		// Any failure counts as a no, which at worst leaves a longer prefix.
		if a.ask(ctx, who, g.span) != nil {
			return false
		}
		found = g
		return true
	}
	// The two ends come first. Where grants are of single keys the longest fails, and with
	// auth off the empty one holds.
	if !allows(len(longest)) || longest == "" || allows(0) {
		return found
	}
	for low, high := 1, len(longest); low < high; {
		if middle := (low + high) / 2; allows(middle) {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return found
}

// ask reads the range at a revision that cannot exist. etcd checks permission
// first, so "future revision" means yes, and no key is touched.
func (a *Authorizer) ask(ctx context.Context, who upstream.Credential, s span) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	return a.Ask(ctx, who, &pb.RangeRequest{Key: []byte(s.key), RangeEnd: []byte(s.end), Revision: upstream.ImpossibleRevision, Serializable: true, CountOnly: true})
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
