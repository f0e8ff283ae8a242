package lease

import "time"

// renewalSlack is how much later than a third of its TTL a lease's next renewal may come. clientv3
// looks for leases that are due twice a second.
const renewalSlack = 750 * time.Millisecond

// A reading is what etcd said of a lease at some moment between asked and answered.
type reading struct {
	// ttl is the one that was granted, or 0 if the lease is gone.
	ttl time.Duration
	// left is rounded toward zero, to whole seconds.
	left            time.Duration
	term            uint64
	asked, answered time.Time
}

func (r reading) alive() bool { return r.ttl > 0 }

// A countdown is what an owner knows of etcd's own countdown for a lease.
//
// A holder may renew its lease where the owner does not see it: on etcd, or through a proxy that
// is not strict. Within one raft term only a renewal moves etcd's countdown, so a reading that
// ends later than an earlier one shows such a holder. An election moves it too, and hides what went
// just before. So the owner reads the countdown from when a renewal is overdue, and revokes only
// once a holder would have had to renew since the first reading.
type countdown struct {
	// In term, etcd ends the lease before endsBy, unless it is renewed.
	term   uint64
	endsBy time.Time
	// silentAt is when a holder that lives will have shown itself. It is zero until the first reading.
	silentAt time.Time
}

// renewalPeriod is the longest that etcd's clients leave between renewals.
func renewalPeriod(ttl time.Duration) time.Duration { return ttl/3 + renewalSlack }

// note takes in a reading of a lease that lives, and reports whether that shows a renewal.
func (c *countdown) note(r reading) (renewed bool) {
	if r.term != c.term {
		c.term, c.endsBy = r.term, r.answered.Add(r.left+time.Second)
	}
	if c.silentAt.IsZero() {
		c.silentAt = c.endsBy.Add(renewalPeriod(r.ttl) - r.ttl)
	}
	return r.left > 0 && r.asked.Add(r.left).After(c.endsBy)
}

// nextReading returns the first time after from at which to read the countdown. Readings are a
// tenth of the TTL apart. Each is a whole number of seconds before endsBy, where etcd's rounding
// hides no renewal.
func (c *countdown) nextReading(from time.Time, ttl time.Duration) time.Time {
	step := max(time.Second, (ttl / 10).Truncate(time.Second))
	ahead := c.endsBy.Sub(from) % step
	if ahead <= 0 {
		ahead += step
	}
	return from.Add(ahead)
}
