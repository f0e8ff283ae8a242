package contain

import (
	"context"
	"errors"
	"sync/atomic"
)

var errScopePanicked = errors.New("a task that this cluster needs has panicked; see the log, and restart Caddy")

// A Scope is the long-running goroutines that one cluster needs.
//
// Most panics end a call or a connection, and the next one starts afresh. Nothing replaces a loop
// that has ended, and starting it again could act on state that it left half changed. So its
// cluster, and no other, reports a fault from then on.
type Scope struct{ panicked atomic.Bool }

type scopeKey struct{}

// Context returns ctx with the Scope in it, for Group.Essential.
func (s *Scope) Context(ctx context.Context) context.Context {
	return context.WithValue(ctx, scopeKey{}, s)
}

// Fault is nil unless one of the Scope's goroutines has panicked.
func (s *Scope) Fault() error {
	if s.panicked.Load() {
		return errScopePanicked
	}
	return nil
}

// Essential is Go for a loop whose panic is a fault of the Scope in ctx, if that has one.
func (g *Group) Essential(ctx context.Context, loop func(context.Context)) {
	g.Go(func() {
		defer Handle(func(error) {
			if scope, ok := ctx.Value(scopeKey{}).(*Scope); ok {
				scope.panicked.Store(true)
			}
		})
		loop(ctx)
	})
}

// Together runs loops as Essential does, and waits for them all. A loop that ran in the caller's
// own goroutine, above a deferred Wait, would have its panic held up until the others had ended.
func Together(ctx context.Context, loops ...func(context.Context)) {
	var running Group
	for _, loop := range loops {
		running.Essential(ctx, loop)
	}
	running.Wait()
}
