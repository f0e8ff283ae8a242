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

import "sync"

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
