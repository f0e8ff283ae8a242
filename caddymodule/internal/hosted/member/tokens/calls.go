package tokens

import (
	"context"
	"sync"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// calls keeps a member's database open for as long as a call may read it.
//
// A member that learns of its removal closes its database and leaves its ports open. A read
// then panics, in the call or in a goroutine of a watch, where nothing could recover it. But
// etcd first waits for the goroutines that are attached to it, and one of those runs drain.
type calls struct {
	// running is held for reading by each call.
	running sync.RWMutex
	// open ends when drain begins.
	open context.Context
	shut context.CancelFunc
}

func newCalls() *calls {
	c := new(calls)
	c.open, c.shut = context.WithCancel(context.Background())
	return c
}

// run gives call a context that drain ends.
func (c *calls) run(ctx context.Context, call func(context.Context) error) error {
	if !c.running.TryRLock() {
		return rpctypes.ErrGRPCStopped
	}
	defer c.running.RUnlock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer contain.OnDone(c.open, cancel)()
	err := contain.Do(func() error { return call(ctx) })
	if err != nil && c.open.Err() != nil {
		return rpctypes.ErrGRPCStopped
	}
	return err
}

// drain refuses new calls, and ends the others. One that is sending to a stalled client
// returns when the member's ports are closed.
func (c *calls) drain() {
	c.shut()
	c.running.Lock() // It is never unlocked.
}
