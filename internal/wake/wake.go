// Package wake has the ways in which goroutines here wait for one another.
package wake

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// A Signal tells any number of waiters that some state has changed. Take Next
// before reading the state, or a change in between is missed. The zero value
// is ready, and costs nothing while nobody waits.
type Signal struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Broadcast closes.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Broadcast wakes every waiter.
func (s *Signal) Broadcast() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// Until waits for done to hold, testing it again after each Broadcast.
func (s *Signal) Until(ctx context.Context, done func() bool) error {
	if done() {
		return nil
	}
	for {
		next := s.Next()
		if done() {
			return nil
		}
		select {
		case <-next:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// A Bell wakes one worker. Rings that come while it is busy merge into one.
type Bell chan struct{}

// NewBell returns a silent Bell.
func NewBell() Bell { return make(Bell, 1) }

// Ring never blocks.
func (b Bell) Ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

// Wait returns after a ring or after d, and reports whether ctx is still live.
func (b Bell) Wait(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-b:
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	return Bell(nil).Wait(ctx, d)
}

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
