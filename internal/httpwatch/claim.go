package httpwatch

import (
	"errors"
	"fmt"
	"sync/atomic"
)

const (
	// smallReply is the most that a request may hold without a claim, so that
	// clients that stall on large replies cannot keep small ones out.
	smallReply = 64 << 10
	// fullReplies is how many replies of the largest size a handler holds at once.
	fullReplies = 16
)

var (
	errTooLarge = errors.New("the snapshot is over max_response_size")
	errBusy     = errors.New("too many large replies are being sent; try again")
)

// A claim is one request's share of the memory that its handler spends on replies.
type claim struct {
	total *atomic.Int64
	// limit bounds one reply.
	limit int
	held  int64
}

// resize makes the claim cover a reply of size bytes, or leaves it as it was.
func (c *claim) resize(size int) error {
	if size > c.limit {
		return fmt.Errorf("%w (%d bytes); ask for a narrower prefix", errTooLarge, c.limit)
	}
	if size <= smallReply {
		c.release()
		return nil
	}
	more := int64(size) - c.held
	if total := c.total.Add(more); more > 0 && (total-1)/fullReplies >= int64(c.limit) {
		c.total.Add(-more)
		return errBusy
	}
	c.held += more
	return nil
}

func (c *claim) release() {
	if c.held != 0 {
		c.total.Add(-c.held)
		c.held = 0
	}
}
