package lease

import (
	"math"
	"sync"
	"time"

	"github.com/google/btree"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A claim is this proxy's ownership of a lease's deadline.
type claim struct {
	// rev is the owner key's revision. It is 0 for a lease that is only listed
	// here so that its key gets a look.
	rev int64
	// deadline is ttl after the last acknowledgement, or after the last attempt
	// that etcd was not there to answer. term is the raft term of the former.
	deadline time.Time
	ttl      time.Duration
	term     uint64
	// fenced says that a swap to "expired" has been sent for rev. It may land at
	// any later time, so nothing is acknowledged at rev again.
	fenced bool
}

type entry struct {
	id int64
	claim
	// waiting counts renewals that have arrived and have no reply yet.
	waiting int
	// reported is the least time to live that has been given out since the last
	// renewal.
	reported int64
	etcds    countdown
	// lateAt is when the next renewal will be overdue. The lease gets no look before then.
	lateAt time.Time

	// due is when to look at the lease. It must not change while the entry is in the schedule.
	due time.Time
}

func (e *entry) dueBefore(other *entry) bool {
	order := e.due.Compare(other.due)
	return order < 0 || order == 0 && e.id < other.id
}

// A table holds the deadlines of one proxy. It does no I/O.
type table struct {
	mu      sync.Mutex
	entries map[int64]*entry
	// schedule has the entries that are not being looked at. It is nil while entries is.
	schedule *btree.BTreeG[*entry]
}

// entry lists a lease, unless it is listed already.
func (t *table) entry(id int64) *entry {
	e := t.entries[id]
	if e == nil {
		if t.entries == nil {
			t.entries, t.schedule = map[int64]*entry{}, btree.NewG(32, (*entry).dueBefore)
		}
		e = &entry{id: id, due: time.Now()}
		t.entries[id] = e
		t.schedule.ReplaceOrInsert(e)
	}
	return e
}

// own starts a countdown, after a write of the owner key that made it rev.
func (t *table) own(id, rev int64, ttl time.Duration, term uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entry(id)
	if rev > e.rev {
		e.rev, e.fenced = rev, false
	}
	e.restart(ttl, term)
}

func (e *entry) restart(ttl time.Duration, term uint64) {
	now := time.Now()
	e.deadline, e.ttl, e.term, e.reported = now.Add(ttl), ttl, term, math.MaxInt64
	e.etcds = countdown{term: term, endsBy: e.deadline}
	e.lateAt = e.lookAfter(now.Add(renewalPeriod(ttl)), e.deadline)
}

// lookAfter returns the time of the first reading after from, or latest if that is sooner.
func (e *entry) lookAfter(from, latest time.Time) time.Time {
	if next := e.etcds.nextReading(from, e.ttl); next.Before(latest) {
		return next
	}
	return latest
}

// extend restarts a countdown if the owner key, read at rev, is this proxy's.
func (t *table) extend(id, rev int64, ttl time.Duration, term uint64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries[id]
	if e == nil || e.rev != rev || e.fenced {
		return false
	}
	e.restart(ttl, term)
	return true
}

// begin holds off a lease's expiry until end is called with the result.
func (t *table) begin(id int64) *entry {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries[id]
	if e != nil {
		e.waiting++
	}
	return e
}

// end takes an unanswered renewal as a sign of life: its holder did its part.
func (t *table) end(e *entry, unanswered bool) {
	if e == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if e.waiting--; unanswered {
		e.restart(e.ttl, e.term)
	}
}

// inspect gives up any claim on a lease, and has its key looked at now.
func (t *table) inspect(id int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.remove(t.entries[id])
	t.entry(id)
}

// dueSoon reports whether a lease, unless it is renewed, will be looked at before the next sweep.
func (t *table) dueSoon(id int64) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries[id]
	return e != nil && time.Until(e.lateAt) < sweepInterval
}

func (t *table) remove(e *entry) {
	if e != nil {
		delete(t.entries, e.id)
		t.schedule.Delete(e)
	}
}

func (t *table) clear() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.entries, t.schedule = nil, nil
}

// overdue takes from the schedule a lease that is due for a look, with its
// claim as it is now. The caller must pass it to release.
func (t *table) overdue() (*entry, claim) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for now := time.Now(); t.schedule != nil; {
		e, ok := t.schedule.Min()
		if !ok || e.due.After(now) {
			break
		}
		t.schedule.DeleteMin()
		switch {
		case e.lateAt.After(now):
			e.due = e.lateAt
		case e.waiting > 0 && e.deadline.After(now):
			e.due = e.lookAfter(now, e.deadline) // It is etcd that is late, and needs no more load.
		default:
			return e, e.claim
		}
		t.schedule.ReplaceOrInsert(e)
	}
	return nil, claim{}
}

// note takes in a reading of a lease that this proxy owns. It returns when the next is due, or the
// zero time if this one found the lease unrenewed at its end.
func (t *table) note(e *entry, seen claim, r reading) (next time.Time, renewedElsewhere bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e.claim != seen || e.waiting > 0 {
		return time.Now().Add(etcdSlack), false // The reading may show a renewal of this proxy's own.
	}
	if e.etcds.note(r) {
		return time.Time{}, true
	}
	end := e.deadline
	if e.etcds.silentAt.After(end) {
		end = e.etcds.silentAt
	}
	if r.asked.Before(end) {
		return e.lookAfter(time.Now(), end), false
	}
	return time.Time{}, false
}

// fence reports whether the swap to "expired" may be sent, and notes that it is.
func (t *table) fence(e *entry, seen claim) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries[e.id] != e || e.claim != seen || e.waiting > 0 {
		return false
	}
	e.fenced = true
	return true
}

// release schedules another look after again. If that is 0 it forgets the lease,
// unless it has been renewed in the meantime.
func (t *table) release(e *entry, seen claim, again time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.entries[e.id] != e:
	case again == 0 && e.deadline.Equal(seen.deadline):
		t.remove(e)
	default:
		e.due = time.Now().Add(again)
		t.schedule.ReplaceOrInsert(e)
	}
}

// remaining corrects etcd's time to live for a lease whose owner key is at rev.
// Within one term etcd is right, and also knows of renewals made elsewhere.
func (t *table) remaining(id, rev int64, term uint64, etcds int64) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	e := t.entries[id]
	if e == nil || e.rev != rev {
		return etcds
	}
	if term != e.term {
		etcds = min(etcds, e.reported, max(0, int64(time.Until(e.deadline)/time.Second)))
	}
	e.reported = etcds
	return etcds
}

// count returns how many leases are listed, and how many of them are overdue.
func (t *table) count() (listed, overdue int64) {
	now := time.Now()
	for passed := range wake.Walk(&t.mu, &t.entries, func(_ int64, e *entry) (bool, bool) { return !e.deadline.After(now), true }) {
		if listed++; passed {
			overdue++
		}
	}
	return listed, overdue
}
