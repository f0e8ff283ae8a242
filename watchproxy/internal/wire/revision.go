package wire

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

const (
	// changeCost is the memory of a change apart from its rows.
	changeCost = 96
	// resolveBatch is how many previous values are read in one transaction.
	resolveBatch = 256
	// Changes are encoded at once if there are no more than this many, of this size.
	fewChanges = 256
	fewBytes   = 64 << 10
)

// A Run is the changes From to To of one revision. A revision with many changes deletes
// keys in order, so a range matches one run of it however large it is.
type Run struct{ From, To int }

// A View is all that makes the same changes look different to two watches.
type View struct {
	Flags Flags
	// Strip is the length of the namespace.
	Strip int
}

func (v View) hides(c *mirror.Change) bool {
	return c.Deleted && v.Flags&NoDelete != 0 || !c.Deleted && v.Flags&NoPut != 0
}

// A Revision is the changes of one revision, and the previous values of those that
// somebody has needed. Any number of goroutines may use it.
type Revision struct {
	changes []mirror.Change
	size    atomic.Int64
	// deletes counts the deletes before each change, and before the end. It is nil for
	// a single change.
	deletes []int32

	// mu is held while previous values are read, so that each is read once. One that
	// has been resolved never changes, and is used without the lock.
	mu       sync.Mutex
	previous [][]byte
	resolved []bool
}

// NewRevision keeps changes, which must stay as they are while it or an excerpt of it is
// in use.
func NewRevision(changes []mirror.Change) *Revision {
	r := &Revision{changes: changes}
	r.size.Store(int64(SizeOf(changes)))
	if len(changes) > 1 {
		r.deletes = make([]int32, len(changes)+1)
		for i := range changes {
			r.deletes[i+1] = r.deletes[i]
			if changes[i].Deleted {
				r.deletes[i+1]++
			}
		}
	}
	return r
}

// Count is how many of some changes a view's filters let through.
func (r *Revision) Count(runs []Run, v View) (shown int) {
	if r.deletes == nil {
		if v.hides(&r.changes[0]) {
			return 0
		}
		return 1
	}
	for _, run := range runs {
		deletes := int(r.deletes[run.To] - r.deletes[run.From])
		if v.Flags&NoDelete == 0 {
			shown += deletes
		}
		if v.Flags&NoPut == 0 {
			shown += run.To - run.From - deletes
		}
	}
	return shown
}

// SizeOf is the memory that changes take.
func SizeOf(changes []mirror.Change) (size int) {
	for i := range changes {
		size += changeCost + len(changes[i].Row)
	}
	return size
}

// Size is the memory that the revision holds.
func (r *Revision) Size() int { return int(r.size.Load()) }

// Resolve reads the previous values of some changes from a store.
func (r *Revision) Resolve(store *mirror.Store, runs []Run) error {
	for _, run := range runs {
		for from := run.From; from < run.To; from += resolveBatch {
			if err := r.resolve(store, from, min(run.To, from+resolveBatch)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *Revision) resolve(store *mirror.Store, from, to int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.previous == nil {
		r.previous, r.resolved = make([][]byte, len(r.changes)), make([]bool, len(r.changes))
	}
	if !slices.Contains(r.resolved[from:to], false) {
		return nil
	}
	rows, err := store.Previous(r.changes[from:to])
	for i, row := range rows {
		if !r.resolved[from+i] {
			r.previous[from+i], r.resolved[from+i] = row, true
			r.size.Add(int64(len(row)))
		}
	}
	return err
}

func (r *Revision) event(i int, v View) event {
	e := event{deleted: r.changes[i].Deleted, kv: newRow(r.changes[i].Row, v.Strip)}
	if v.Flags&PrevKV != 0 {
		e.previous = newRow(r.previous[i], v.Strip)
	}
	return e
}

// Single reports whether runs are just one change.
func Single(runs []Run) bool { return len(runs) == 1 && runs[0].To-runs[0].From == 1 }

// Payload returns some changes as a view shows them, which must Count some. With PrevKV they must have
// been resolved.
//
// One change, or a few small ones, are encoded at once. More become an excerpt, which
// refers to the revision, and is encoded as it is written. So this takes a short time
// however many changes there are, and ranges that overlap share them.
func (r *Revision) Payload(runs []Run, v View) *Payload {
	p := &Payload{Rev: r.changes[0].Rev, Events: true}
	if Single(runs) {
		p.Data = r.event(runs[0].From, v).append(nil)
		return p
	}
	p.excerpt = &excerpt{revision: r, runs: slices.Clone(runs), view: v}
	if r.Count(runs, View{}) <= fewChanges && p.excerpt.size() <= fewBytes {
		p.Data = make([]byte, 0, p.excerpt.size())
		for e := range p.excerpt.events {
			p.Data = e.append(p.Data)
		}
		p.excerpt = nil
	}
	return p
}

// An excerpt is some of a revision's changes, in one view.
type excerpt struct {
	revision *Revision
	runs     []Run
	view     View
	// measured is the size of the events, once that is known.
	measured atomic.Int64
}

func (x *excerpt) events(yield func(event) bool) {
	for _, run := range x.runs {
		for i := run.From; i < run.To; i++ {
			if !x.view.hides(&x.revision.changes[i]) && !yield(x.revision.event(i, x.view)) {
				return
			}
		}
	}
}

func (x *excerpt) size() int {
	size := int(x.measured.Load())
	if size == 0 {
		for e := range x.events {
			size += e.size()
		}
		x.measured.Store(int64(size))
	}
	return size
}

// Pins returns the revision that a payload keeps in memory, or nil.
func (p *Payload) Pins() *Revision {
	if p.excerpt == nil {
		return nil
	}
	return p.excerpt.revision
}

// Parts yields the encoded fields in parts, each of which is a WatchResponse by itself, and is good until the next.
// So a reader that keeps little of each event needs no room for a whole large response.
func (p *Payload) Parts(yield func([]byte) bool) {
	if p.excerpt == nil {
		yield(p.Data)
		return
	}
	var part []byte
	for e := range p.excerpt.events {
		part = e.append(part[:0])
		if !yield(part) {
			return
		}
	}
}
