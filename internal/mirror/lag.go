package mirror

import (
	"sync"
	"sync/atomic"
	"time"
)

// maxReadings bounds a lagMeter. Past it, the latest reading replaces the one before.
const maxReadings = 1024

// A lagMeter tells the age of the oldest write that the mirror lacks. Events carry no
// time, so it goes by the reads of etcd's head, and takes the revisions between two of
// those to have been written at an even pace.
type lagMeter struct {
	// reached is the mirror's revision.
	reached atomic.Int64

	mu sync.Mutex
	// readings are in order of time. Those before the last that was reached are dropped.
	readings []reading
}

// A reading is etcd's revision, and when it was asked for.
type reading struct {
	at  time.Time
	rev int64
}

func (l *lagMeter) note(r reading) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.dropReached(l.reached.Load())
	l.readings = append(l.readings[:min(len(l.readings), maxReadings-1)], r)
}

// reset is for a history that starts again.
func (l *lagMeter) reset() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.readings = nil
	l.reached.Store(0)
}

// dropReached needs l.mu.
func (l *lagMeter) dropReached(reached int64) {
	for len(l.readings) > 1 && l.readings[1].rev <= reached {
		l.readings = l.readings[1:]
	}
}

func (l *lagMeter) lag(now time.Time) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	reached := l.reached.Load()
	l.dropReached(reached)
	if len(l.readings) == 0 {
		return 0
	}
	before := l.readings[0]
	if before.rev > reached {
		return now.Sub(before.at)
	}
	if len(l.readings) == 1 {
		// Nothing is known to be missing. But anything may be, once a reading is overdue.
		return max(0, now.Sub(before.at)-pollInterval)
	}
	after := l.readings[1]
	share := float64(reached+1-before.rev) / float64(after.rev-before.rev)
	written := before.at.Add(time.Duration(share * float64(after.at.Sub(before.at))))
	return now.Sub(written)
}

// currentAt is when the mirror was last known to lack nothing, or zero.
func (l *lagMeter) currentAt() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	reached := l.reached.Load()
	if l.dropReached(reached); len(l.readings) == 0 || l.readings[0].rev > reached {
		return time.Time{}
	}
	return l.readings[0].at
}
