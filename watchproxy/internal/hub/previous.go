package hub

import (
	"slices"

	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// previousWork is how many changes are looked over for one unit of work.
const previousWork = 256

// previousValues is how far a pass has got with reading what its changes replaced.
//
// The live pass and the short ride have others waiting on them, so each reads only so many
// values for a revision. A watch that needs more goes to the long ride.
type previousValues struct {
	// read tells which changes have theirs. It is empty until one is needed.
	read []bool
	// allowance is how many more may be read, on any lane but the long one.
	allowance int
	// verdict is for the hit at hand.
	verdict verdict
}

type verdict uint8

const (
	undecided verdict = iota
	allRead
	tooMany
)

// readPrevious returns an errand that reads some of the values that the hit at hand lacks, or
// else gives the hit its verdict.
func (sh *shard) readPrevious(p *pass) errand {
	values := &p.previous
	if len(values.read) == 0 {
		values.read = append(values.read, make([]bool, len(p.changes))...)
	}
	limit := sh.sizes.previous
	if p.lane != index.Long {
		limit = values.allowance + 1
	}
	runs, count := values.lacking(p.hits[p.served].runs, limit, &sh.budget)
	switch {
	case count == 0:
		values.verdict = allRead
		return nil
	case p.lane != index.Long && count > values.allowance:
		values.verdict = tooMany
		return nil
	}
	values.allowance -= count

	store, revision, serial := sh.store, p.revision, p.serial
	return func() func() {
		err := revision.Resolve(store, runs)
		return func() {
			switch {
			case err != nil:
				values.allowance = 0
				sh.noteFailure(store, err)
			case p.serial == serial && p.changes != nil:
				values.note(runs)
			}
		}
	}
}

// lacking returns the first of the changes in runs that are not read, up to limit.
func (v *previousValues) lacking(runs []wire.Run, limit int, budget *int) (lacking []wire.Run, count int) {
	for _, run := range runs {
		*budget -= (run.To - run.From) / previousWork
		for from := run.From; count < limit; {
			skip := slices.Index(v.read[from:run.To], false)
			if skip < 0 {
				break
			}
			from += skip
			to := from + 1
			for to < run.To && !v.read[to] && count+to-from < limit {
				to++
			}
			lacking = append(lacking, wire.Run{From: from, To: to})
			count, from = count+to-from, to
		}
	}
	return lacking, count
}

func (v *previousValues) note(runs []wire.Run) {
	for _, run := range runs {
		for i := run.From; i < run.To; i++ {
			v.read[i] = true
		}
	}
}

func (v *previousValues) reset() {
	if cap(v.read) > maxKeptHits {
		v.read = nil
	}
	v.read, v.verdict = v.read[:0], undecided
}
