package h2

import "time"

// An instant is a time.Time in a third of the space, since every stream holds several.
// As a deadline, zero is never.
type instant time.Duration

// longAgo is a deadline that has passed.
const longAgo instant = 1

// epoch is early enough for zero and longAgo not to be recent.
var epoch = time.Now().Add(-time.Hour)

func now() instant { return instant(time.Since(epoch)) }

func instantOf(t time.Time) instant {
	if t.IsZero() {
		return 0
	}
	return max(longAgo, instant(t.Sub(epoch)))
}

// after returns the deadline for a timeout, of which zero or less is none.
func after(timeout time.Duration) instant {
	if timeout <= 0 {
		return 0
	}
	return now().add(timeout)
}

func (i instant) add(d time.Duration) instant { return i + instant(d) }
func (i instant) passed() bool                { return i != 0 && i <= now() }
func (i instant) left() time.Duration         { return time.Duration(i - now()) }

func (i instant) time() time.Time {
	if i == 0 {
		return time.Time{}
	}
	return epoch.Add(time.Duration(i))
}

// earlier returns the first of two deadlines.
func earlier(a, b instant) instant {
	if a == 0 || b != 0 && b < a {
		return b
	}
	return a
}
