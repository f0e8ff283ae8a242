// Package budget bounds the memory that the large messages of many calls hold
// together, however slowly their clients send or read.
package budget

import "sync/atomic"

// Small is the most that a call may hold without drawing on its budget, so that
// clients that stall on large messages cannot keep small ones out.
const Small = 64 << 10

// A Budget is shared by the calls of one handler.
type Budget struct {
	limit   int64
	refusal error
	used    atomic.Int64
}

// New returns a budget of limit bytes, past which claims fail with refusal.
func New(limit int64, refusal error) *Budget { return &Budget{limit: limit, refusal: refusal} }

// A Claim is one message's share of a budget, for one goroutine at a time. The
// zero Claim has no budget, and is never refused.
type Claim struct {
	budget *Budget
	held   int64
}

// Claim returns a claim that holds nothing yet.
func (b *Budget) Claim() Claim { return Claim{budget: b} }

// Resize makes the claim cover size bytes, or leaves it as it was. A claim that
// is alone may be of any size, since waiting would not help it.
func (c *Claim) Resize(size int) error {
	want := int64(size)
	if size <= Small {
		want = 0
	}
	more := want - c.held
	if more == 0 || c.budget == nil {
		return nil
	}
	if used := c.budget.used.Add(more); more > 0 && used > max(c.budget.limit, want) {
		c.budget.used.Add(-more)
		return c.budget.refusal
	}
	c.held = want
	return nil
}

// Release gives back all that the claim holds.
func (c *Claim) Release() { _ = c.Resize(0) }
