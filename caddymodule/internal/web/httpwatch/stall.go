package httpwatch

import (
	"context"
	"io"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// stallWait is how often a large reply is checked. A client that has taken nothing since
// the last check is cut off, if others wait for the memory that it holds.
const stallWait = 5 * time.Second

// A stallGuard watches over the writing of one large reply.
type stallGuard struct {
	to    io.Writer
	wrote atomic.Bool
	stop  func()
}

// guardStalls calls cutOff after an interval in which nothing was written, if others are
// starved then. The guard must be stopped.
func guardStalls(to io.Writer, interval time.Duration, starved func() bool, cutOff func()) *stallGuard {
	ctx, cancel := context.WithCancel(context.Background())
	var watching contain.Group
	g := &stallGuard{to: to, stop: func() { cancel(); watching.Wait() }}
	watching.Go(func() {
		for wake.Sleep(ctx, interval) {
			if !g.wrote.Swap(false) && starved() {
				cutOff()
			}
		}
	})
	return g
}

func (g *stallGuard) Write(p []byte) (int, error) {
	defer g.wrote.Store(true)
	return g.to.Write(p)
}
