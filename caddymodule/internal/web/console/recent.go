package console

import (
	"context"
	"sync"
	"time"
)

// A recent is the last answer to a question that is costly to ask. The zero value has none.
type recent[T any] struct {
	once sync.Once
	// turn is a lock for which the wait can be given up. It guards the rest, and is held while asking.
	turn    chan struct{}
	answer  T
	expires time.Time
}

// get calls ask unless it has an answer that is younger than life. Those who come meanwhile share
// the answer, so ask does not end with ctx, and must have a timeout of its own.
func (r *recent[T]) get(ctx context.Context, life time.Duration, ask func(context.Context) T) (none T, _ error) {
	r.once.Do(func() { r.turn = make(chan struct{}, 1) })
	select {
	case r.turn <- struct{}{}:
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
	defer func() { <-r.turn }()
	if !time.Now().Before(r.expires) {
		r.answer = ask(context.WithoutCancel(ctx))
		r.expires = time.Now().Add(life)
	}
	return r.answer, nil
}
