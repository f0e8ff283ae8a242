// Package authz asks etcd whether a caller may read a range. The proxy holds no
// users or roles, so it cannot come to disagree with etcd about them.
package authz

import (
	"context"
	"math"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// lifetime is how long an answer is used, counted from before the question.
	lifetime = time.Second
	// maxCached bounds the cache in bytes. Questions past it are not cached.
	maxCached     = 4 << 20
	entryOverhead = 256

	// askTimeout bounds a question that etcd holds, as it does for a simple token from
	// a raft index that it has not reached.
	askTimeout = 5 * time.Second
	minRetry   = 50 * time.Millisecond
	maxRetry   = 500 * time.Millisecond
)

// An Authorizer is safe for concurrent use.
type Authorizer struct {
	up *upstream.Upstream

	mu sync.Mutex
	// All of answers is dropped at expires, so none outlives lifetime.
	answers map[question]*answer
	size    int
	expires time.Time
}

type question struct{ token, key, end string }

func everything(token string) question { return question{token, keyspace.Lowest, keyspace.Lowest} }

// An answer is shared by all who ask while it is on its way.
type answer struct {
	// err is set before done is closed.
	err  error
	done chan struct{}
}

// New returns an Authorizer that asks up.
func New(up *upstream.Upstream) *Authorizer { return &Authorizer{up: up} }

// Forget drops every cached answer.
func (a *Authorizer) Forget() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.expires = time.Time{}
}

// Unrestricted reports, without asking, whether the holder of token is known to
// be allowed every range that is not inverted. While auth is off that is so for
// everyone.
func (a *Authorizer) Unrestricted(token string) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if ans := a.answers[everything(token)]; ans != nil && time.Until(a.expires) > 0 {
		select {
		case <-ans.done:
			return ans.err == nil
		default:
		}
	}
	return false
}

// Check returns nil if the holder of token may read the range, and otherwise
// an error for which upstream.Denied holds. While etcd cannot be asked it waits
// until ctx ends, because clients take a refusal as final.
func (a *Authorizer) Check(ctx context.Context, token string, key, end []byte) error {
	for retry := wake.NewBackoff(minRetry, maxRetry); ; {
		err := a.Try(ctx, token, key, end)
		if err == nil || upstream.Denied(err) {
			return err
		}
		// A range that is too large to ask about would be retried forever.
		if status.Code(err) == codes.ResourceExhausted {
			return err
		}
		if !retry.Sleep(ctx) {
			return context.Cause(ctx)
		}
	}
}

// Try is Check with one attempt.
func (a *Authorizer) Try(ctx context.Context, token string, key, end []byte) error {
	// etcd does not count an inverted range as part of the whole keyspace.
	if !keyspace.Inverted(key, end) {
		if err := a.cached(ctx, everything(token), true); !upstream.Denied(err) {
			return err
		}
	}
	// A refusal is never taken from the cache: a role may just have been granted.
	return a.cached(ctx, question{token, string(key), string(end)}, false)
}

func (a *Authorizer) cached(ctx context.Context, q question, keepRefusal bool) error {
	a.mu.Lock()
	if time.Until(a.expires) <= 0 {
		a.answers, a.size, a.expires = map[question]*answer{}, 0, time.Now().Add(lifetime)
	}
	ans, asked := a.answers[q]
	if !asked {
		ans = &answer{done: make(chan struct{})}
		if a.size += entryOverhead + len(q.token) + len(q.key) + len(q.end); a.size <= maxCached {
			a.answers[q] = ans
		}
	}
	a.mu.Unlock()

	if asked {
		select {
		case <-ans.done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		if !keepRefusal && ans.err != nil {
			return a.ask(ctx, q)
		}
		return ans.err
	}
	ans.err = a.ask(ctx, q)
	if ans.err != nil && !upstream.Denied(ans.err) {
		a.mu.Lock()
		if a.answers[q] == ans {
			delete(a.answers, q)
		}
		a.mu.Unlock()
	}
	close(ans.done)
	return ans.err
}

// ask reads the range at a revision that cannot exist. etcd checks permission
// first, so "future revision" means yes, and no key is touched.
func (a *Authorizer) ask(ctx context.Context, q question) error {
	ctx, cancel := context.WithTimeout(upstream.WithToken(ctx, q.token), askTimeout)
	defer cancel()
	_, err := pb.NewKVClient(a.up.Callers()).Range(ctx, &pb.RangeRequest{
		Key: []byte(q.key), RangeEnd: []byte(q.end), Revision: math.MaxInt64, Serializable: true, CountOnly: true,
	})
	if upstream.Is(err, rpctypes.ErrGRPCFutureRev) {
		return nil
	}
	return err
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
