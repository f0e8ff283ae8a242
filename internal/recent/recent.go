// Package recent shares the answer to a costly question among those who need it.
package recent

import (
	"context"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// An Answer is the last one to a question, of which at most one is under way. The zero value has none.
type Answer[T any] struct {
	mu   sync.Mutex
	last *question[T]
}

type question[T any] struct {
	askedAt time.Time
	// done is closed once the rest is set. Until then answeredAt is zero, and needs Answer.mu.
	done       chan struct{}
	value      T
	err        error
	answeredAt time.Time
}

// Get returns an answer that came less than maxAge ago, or that of the question under way. If there
// is neither, it starts ask. Other callers share that, so it outlasts ctx, has none of its values, and
// must have a timeout of its own. The error is the end of ctx, or a panic.
func (a *Answer[T]) Get(ctx context.Context, maxAge time.Duration, ask func(context.Context) T) (T, error) {
	return a.join(ask, func(last *question[T]) bool { return time.Since(last.answeredAt) < maxAge }).await(ctx)
}

// Since is Get for an answer that must show all that happened before t. Its question is asked at t or
// later, so those who come while one is under way share the next.
func (a *Answer[T]) Since(ctx context.Context, t time.Time, ask func(context.Context) T) (T, error) {
	isNew := func(q *question[T]) bool { return !q.askedAt.Before(t) }
	for {
		q := a.join(ask, isNew)
		if value, err := q.await(ctx); err != nil || isNew(q) {
			return value, err
		}
	}
}

func (q *question[T]) await(ctx context.Context) (none T, _ error) {
	select {
	case <-q.done:
		return q.value, q.err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// Pending reports whether a question is under way.
func (a *Answer[T]) Pending() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.last != nil && a.last.answeredAt.IsZero()
}

func (a *Answer[T]) join(ask func(context.Context) T, willDo func(answered *question[T]) bool) *question[T] {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.last != nil && (a.last.answeredAt.IsZero() || willDo(a.last)) {
		return a.last
	}
	q := &question[T]{askedAt: time.Now(), done: make(chan struct{})}
	a.last = q
	contain.Go(func() {
		q.err = contain.Do(func() error {
			q.value = ask(context.Background())
			return nil
		})
		a.mu.Lock()
		defer a.mu.Unlock()
		q.answeredAt = time.Now()
		close(q.done)
	})
	return q
}
