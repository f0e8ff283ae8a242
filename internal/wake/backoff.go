package wake

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// A Backoff spaces out the tries at something that keeps failing. The pauses
// double, with jitter so that many proxies do not come back together. It is for
// one goroutine at a time.
type Backoff struct{ pauses backoff.ExponentialBackOff }

// NewBackoff returns a Backoff whose pauses go from about first to about most.
func NewBackoff(first, most time.Duration) Backoff {
	return Backoff{backoff.ExponentialBackOff{InitialInterval: first, MaxInterval: most, Multiplier: 2, RandomizationFactor: 0.2}}
}

// Next returns the next pause.
func (b *Backoff) Next() time.Duration { return b.pauses.NextBackOff() }

// Sleep waits for the next pause, and reports whether ctx is still live.
func (b *Backoff) Sleep(ctx context.Context) bool { return Sleep(ctx, b.Next()) }

// Reset goes back to the first pause.
func (b *Backoff) Reset() { b.pauses.Reset() }

// Briefly bounds a wait that the proxy adds to a call: by most, and by half of
// the time that the call has left. The other half is for its answer.
func Briefly(ctx context.Context, most time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, Allowance(ctx, most))
}

// Allowance is how long Briefly would wait.
func Allowance(ctx context.Context, most time.Duration) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(most, time.Until(deadline)/2)
	}
	return most
}
