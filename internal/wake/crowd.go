package wake

import (
	"context"
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// crowds holds a *crowd for each context that has one, until that context ends.
var crowds sync.Map

// A crowd is the functions that wait for one context.
type crowd struct {
	// mu guards the rest, and the links of the places.
	mu sync.Mutex
	// ring is the start and the end of a circular list.
	ring Place
	// called is whether the context has ended, and all have been called.
	called bool
}

// A Place is one function's in a crowd. There may be millions, so it is its own list element.
type Place struct {
	crowd *crowd
	// previous and next are nil once it has left.
	previous, next *Place
	f              func()
}

// OnDone is context.AfterFunc for a context on which very many wait. It takes a sixth of the
// memory, and calls them one after the other, so f must not block. A little is kept until
// ctx ends, even if nobody waits.
func OnDone(ctx context.Context, f func()) *Place {
	c := crowdOf(ctx)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.called {
		contain.Go(f)
		return nil
	}
	p := &Place{c, c.ring.previous, &c.ring, f}
	p.previous.next, p.next.previous = p, p
	return p
}

func crowdOf(ctx context.Context) *crowd {
	if known, ok := crowds.Load(ctx); ok {
		return known.(*crowd)
	}
	c := new(crowd)
	c.ring.previous, c.ring.next = &c.ring, &c.ring
	if known, raced := crowds.LoadOrStore(ctx, c); raced {
		return known.(*crowd)
	}
	contain.OnDone(ctx, func() {
		for f := c.takeFirst(); f != nil; f = c.takeFirst() {
			f()
		}
		crowds.Delete(ctx)
	})
	return c
}

func (c *crowd) takeFirst() func() {
	c.mu.Lock()
	defer c.mu.Unlock()
	first := c.ring.next
	if first == &c.ring {
		c.called = true
		return nil
	}
	first.unlink()
	return first.f
}

// Leave keeps the function from being called, unless that has begun. p may be nil.
func (p *Place) Leave() {
	if p != nil {
		p.crowd.mu.Lock()
		defer p.crowd.mu.Unlock()
		p.unlink()
	}
}

func (p *Place) unlink() {
	if p.next != nil {
		p.previous.next, p.next.previous = p.next, p.previous
		p.previous, p.next = nil, nil
	}
}
