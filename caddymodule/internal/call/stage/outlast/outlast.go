// Package outlast sees a write through when its caller gives up, as etcd would go on with it.
// Earlier stages then learn what became of it.
package outlast

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// outcomeWait bounds the wait for etcd's answer once the caller has gone. It is longer than etcd's
// own timeout, by default.
const outcomeWait = 10 * time.Second

// Stage gives later stages a context that ends after the caller's.
type Stage struct{}

// Concerns leaves out the calls that wait for a lock, which etcd ends with their caller.
func (Stage) Concerns(m *call.Method) bool { return m.Shape == call.Unary && !m.Has(call.Waits) }

// Handle leaves a read as it is.
func (Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if !c.Writes {
		return next(ctx, c)
	}
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	stop := contain.OnDone(ctx, func() { contain.After(outcomeWait, cancel) })
	defer stop()
	return next(longer, c)
}
