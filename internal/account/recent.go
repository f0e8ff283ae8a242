package account

import "time"

// period is the step in which recent counts are forgotten.
const period = 30 * time.Second

var origin = time.Now()

// An instant is the time since the process began. It is a third of the size of a time.Time.
type instant time.Duration

func now() instant { return instant(time.Since(origin)) }

func (t instant) since(earlier instant) time.Duration { return time.Duration(t - earlier) }

func (t instant) period() uint32 { return uint32(time.Duration(t) / period) }

// recentSpan is the time that a recent count covers at t.
func (t instant) recentSpan() time.Duration {
	return max(time.Second, min(time.Duration(t), period+time.Duration(t)%period))
}

// A recent counts what has happened in this period and the one before. All share their
// periods, so they can be compared.
type recent struct {
	period        uint32
	current, last uint32
}

func (r *recent) advance(t instant) {
	switch p := t.period(); {
	case p == r.period+1:
		*r = recent{period: p, last: r.current}
	case p > r.period:
		*r = recent{period: p}
	}
}

func (r *recent) add(t instant) {
	r.advance(t)
	r.current++
}

func (r *recent) count(t instant) int64 {
	r.advance(t)
	return int64(r.current) + int64(r.last)
}
