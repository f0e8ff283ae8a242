package account

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A stream sends only while its client's bucket is more than half full, so that a client whose
// watches use all of its read_rate can still make calls. One that has had to wait goes on when
// a tenth of a second's worth is to be had.
const (
	keptForCalls = 0.5
	leastPiece   = 0.1
)

// maxNap is how soon a stream that waits notices a new limit.
const maxNap = 100 * time.Millisecond

// Received is called by the stream.
func (c *Call) Received(bytes int) {
	a := c.lock()
	defer a.mu.Unlock()
	a.counts.BytesIn += int64(bytes)
}

// Grant is called by the stream. It returns how many of the bytes may be sent now, and charges
// those. A call that has ended may send what it has left.
func (c *Call) Grant(bytes int) int {
	paced := c.stream.Context().Err() == nil
	a := c.lock()
	defer a.mu.Unlock()
	if rate := c.allowance.follow(c.policy).ReadRate; rate > 0 && c.kind&Exempt == 0 {
		spare := c.allowance.spare(rate)
		if paced && c.kind&Streaming != 0 && spare < float64(bytes) {
			if bytes = int(spare); spare < piece(rate) {
				return 0
			}
		}
		c.allowance.replies.used += float64(bytes)
	}
	a.counts.BytesOut += int64(bytes)
	return bytes
}

// spare is how many bytes streams may send now.
func (al *allowance) spare(rate int64) float64 {
	// The one more lets even a rate of 1 send a byte.
	return al.replies.level(now(), rate) - keptForCalls*float64(rate) + 1
}

func piece(rate int64) float64 { return max(1, leastPiece*float64(rate)) }

// Await is called by the stream. It returns when Grant is worth calling again. A client's streams
// wait in turn, so that only one of them keeps waking.
func (c *Call) Await(ctx context.Context) {
	a := c.lock()
	if c.allowance.turn == nil {
		c.allowance.turn = make(chan struct{}, 1)
	}
	turn := c.allowance.turn
	a.mu.Unlock()

	select {
	case turn <- struct{}{}:
		defer func() { <-turn }()
	case <-ctx.Done():
		return
	}
	for wait := c.timeToPiece(); wait > 0 && wake.Sleep(ctx, min(wait, maxNap)); {
		wait = c.timeToPiece()
	}
}

func (c *Call) timeToPiece() time.Duration {
	defer c.lock().mu.Unlock()
	rate := c.allowance.follow(c.policy).ReadRate
	if rate == 0 {
		return 0
	}
	return timeFor(piece(rate)-c.allowance.spare(rate), rate)
}
