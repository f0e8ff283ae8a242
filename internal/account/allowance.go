package account

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A bucket fills at a rate, up to one second's worth. It is not a rate.Limiter, because a reply
// may be larger than that and is then owed, and because the rate may differ at each use.
// The zero bucket is full.
type bucket struct {
	// used is how far below full it was at the instant at.
	used float64
	at   instant
}

// level brings the bucket up to t, and returns what is in it, which is negative for a debt.
// A rate of 0 is no limit, and forgives all.
func (b *bucket) level(t instant, rate int64) float64 {
	if rate == 0 {
		b.used = 0
	}
	b.used = max(0, b.used-max(0, t.since(b.at).Seconds())*float64(rate))
	b.at = max(b.at, t)
	return float64(rate) - b.used
}

// has reports whether n can be taken without a debt.
func (b *bucket) has(n float64, t instant, rate int64) bool {
	return b.level(t, rate) >= n || rate == 0
}

// take takes one, or whatever is left of that.
func (b *bucket) take(t instant, rate int64) {
	b.level(t, rate)
	b.used = min(b.used+1, float64(rate))
}

// timeFor is how long the bucket needs to gain n.
func timeFor(n float64, rate int64) time.Duration {
	return time.Duration(min(n/float64(rate), time.Hour.Seconds()) * float64(time.Second))
}

// An allowance is what one client has used of one handler's limits. Its account's lock guards it.
type allowance struct {
	account *Account
	// limit is the client's under rules, which are the last that a call has brought.
	rules *Rules
	limit *Limit

	calls, writes, replies, failedLogins bucket
	watches                              int64
	// open counts the calls that draw on it.
	open int
	// turn is full while a stream waits for replies to fill. It is made when first needed.
	turn chan struct{}
}

// follow makes the Policy's rules the allowance's, and returns the limit.
func (al *allowance) follow(p *Policy) *Limit {
	if rules := p.Load(); rules != al.rules {
		al.rules, al.limit = rules, rules.limitOf(al.account.name)
	}
	return al.limit
}

// shortage says which rate a call would pass, if any.
func (al *allowance) shortage(t instant, writes bool) (_ Reason, short bool) {
	switch {
	case !al.calls.has(1, t, al.limit.Calls):
		return OverCalls, true
	case writes && !al.writes.has(1, t, al.limit.Writes):
		return OverWrites, true
	case al.inDebt(t):
		return OverReadRate, true
	}
	return 0, false
}

func (al *allowance) inDebt(t instant) bool { return !al.replies.has(0, t, al.limit.ReadRate) }

// unused reports whether a new allowance would be the same.
func (al *allowance) unused(t instant) bool {
	al.calls.level(t, al.limit.Calls)
	al.writes.level(t, al.limit.Writes)
	al.replies.level(t, al.limit.ReadRate)
	return al.open == 0 && al.calls.used+al.writes.used+al.replies.used == 0
}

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
