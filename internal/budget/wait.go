package budget

import (
	"container/list"
	"context"
	"time"
)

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
