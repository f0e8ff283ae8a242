// Package budget bounds the memory that the large messages of many calls hold
// together, however slowly their clients send or read.
//
// A message is claimed before it is in memory. One that cannot be put off, such as
// a request that is arriving, is claimed with Resize, which never waits. Others
// take turns in a lane, first come, first served.
//
// No claims wait for each other, because a claim holds nothing while it waits, and
// the first in a lane goes ahead, whatever its size, once no other turn in that lane
// is under way. So the limit can be passed, by one message for each lane.
package budget

import (
	"container/list"
	"context"
	"sync"
	"time"
)

// Small is the most that a call may hold without drawing on its budget, so that
// clients that stall on large messages cannot keep small ones out.
const Small = 64 << 10

// A Budget is shared by the calls of one handler.
type Budget struct {
	limit   int64
	refusal error

	// mu guards the rest.
	mu            sync.Mutex
	used          int64
	usual, urgent lane
}

// New returns a budget of limit bytes, past which claims fail with refusal.
func New(limit int64, refusal error) *Budget {
	// A queue keeps its lane full, so the usual lane leaves a quarter to claims that cannot wait.
	return &Budget{limit: limit, refusal: refusal, usual: lane{ceiling: limit - limit/4}, urgent: lane{ceiling: limit}}
}

// Limit is how many bytes the budget has.
func (b *Budget) Limit() int64 { return b.limit }

// A Claim is one message's share of a budget, for one goroutine at a time. The
// zero Claim has no budget, and is never refused.
type Claim struct {
	budget *Budget
	held   int64
	// lane is where the claim has its turn, or nil. A turn lasts while anything is held.
	lane *lane
}

// Claim returns a claim that holds nothing yet.
func (b *Budget) Claim() Claim { return Claim{budget: b} }

// Resize makes the claim cover size bytes, or leaves it as it was. A claim that
// is alone may be of any size, since waiting would not help it.
func (c *Claim) Resize(size int) error {
	b, want := c.budget, charge(size)
	if want == c.held || b == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if want > c.held && b.used-c.held+want > max(b.limit, want) {
		return b.refusal
	}
	c.hold(want, c.lane)
	b.serve()
	return nil
}

// Release gives back all that the claim holds.
func (c *Claim) Release() { _ = c.Resize(0) }

// charge is what a message of this size draws from a budget.
func charge(size int) int64 {
	if size <= Small {
		return 0
	}
	return int64(size)
}

// hold records that the claim has amount, in a turn of l unless that is nil. It needs
// the budget's lock.
func (c *Claim) hold(amount int64, l *lane) {
	if c.lane != nil {
		c.lane.turns--
	}
	if amount == 0 {
		l = nil
	}
	if l != nil {
		l.turns++
	}
	c.budget.used += amount - c.held
	c.held, c.lane = amount, l
}

const (
	// MaxWait is how long a claim waits for its turn before it is refused.
	MaxWait = time.Minute
	// MaxWaiting is how many claims wait in one lane. Further ones are refused at once.
	MaxWaiting = 1024
)

// A lane is claims that take turns. It is guarded by its budget's lock.
type lane struct {
	// ceiling is how far its claims may fill the budget.
	ceiling int64
	// turns counts the claims that were let in, and still hold something.
	turns int
	// queue holds a *waiter for each claim that waits, the oldest first.
	queue list.List
}

// A waiter's claim is given want, and then granted is closed.
type waiter struct {
	claim   *Claim
	want    int64
	granted chan struct{}
}

// Wait makes the claim cover at least size bytes, after those that came before it.
// If it has to wait, it first gives back all that it holds. It fails with ctx's cause,
// or with the budget's refusal past MaxWait or MaxWaiting, and then holds nothing.
//
// The caller must not have a turn through another claim on the same budget.
func (c *Claim) Wait(ctx context.Context, size int) error {
	if c.covers(size) {
		return nil
	}
	return c.wait(ctx, &c.budget.usual, int64(size))
}

// WaitUrgently is Wait for a message that could not be had again. It waits only behind
// others of its kind.
func (c *Claim) WaitUrgently(ctx context.Context, size int) error {
	if c.covers(size) {
		return nil
	}
	return c.wait(ctx, &c.budget.urgent, int64(size))
}

// Try is Wait if that would return at once. Otherwise it changes nothing, and reports false.
func (c *Claim) Try(size int) bool {
	if c.covers(size) {
		return true
	}
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	return c.enter(&c.budget.usual, int64(size))
}

func (c *Claim) covers(size int) bool { return c.budget == nil || charge(size) <= c.held }

func (c *Claim) wait(ctx context.Context, l *lane, want int64) error {
	b, w := c.budget, &waiter{claim: c, want: want, granted: make(chan struct{})}
	place, err := b.enterOrQueue(l, w)
	if place == nil {
		return err
	}
	patience := time.NewTimer(MaxWait)
	defer patience.Stop()
	select {
	case <-w.granted:
		return nil
	case <-patience.C:
		err = b.refusal
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	l.queue.Remove(place)
	c.hold(0, nil) // Its turn may have come meanwhile.
	b.serve()
	return err
}

// enterOrQueue returns w's place in the queue, or nil if it was let in or refused.
func (b *Budget) enterOrQueue(l *lane, w *waiter) (*list.Element, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	defer b.serve()
	if w.claim.enter(l, w.want) {
		return nil, nil
	}
	w.claim.hold(0, nil)
	if l.queue.Len() >= MaxWaiting {
		return nil, b.refusal
	}
	return l.queue.PushBack(w), nil
}

// enter is grant for a claim that is not in the queue, and so must not overtake it.
func (c *Claim) enter(l *lane, want int64) bool { return l.queue.Len() == 0 && c.grant(l, want) }

// grant gives the claim want if that fits, or if nobody else has a turn in l. It needs
// the budget's lock.
func (c *Claim) grant(l *lane, want int64) bool {
	alone := l.turns == 0 || l.turns == 1 && c.lane == l
	if !alone && c.budget.used-c.held+want > l.ceiling {
		return false
	}
	c.hold(want, l)
	return true
}

// serve lets in the waiters whose turn has come. It needs b.mu.
func (b *Budget) serve() {
	for _, l := range [...]*lane{&b.urgent, &b.usual} {
		for first := l.queue.Front(); first != nil; first = l.queue.Front() {
			w := first.Value.(*waiter)
			if !w.claim.grant(l, w.want) {
				break
			}
			l.queue.Remove(first)
			close(w.granted)
		}
	}
}
