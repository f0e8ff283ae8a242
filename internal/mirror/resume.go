package mirror

import (
	"context"
	"fmt"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A session that finds a store has to show that etcd's history is still the store's. A cluster that
// was restored or replaced can have the same ID, and as high a revision.
//
// The best proof is a repeat: the feed starts at the store's last change, and must bring just that
// change, and then nothing up to the store's revision. But a change that is compacted may have lost its
// deletes, and one that is far back would have etcd read all of its history since. Then etcd's keys
// are sampled instead.

// maxRepeatedGap is how far behind the store's revision its last change may be, and be repeated.
const maxRepeatedGap = 10_000

// An overlap says where the feed is among the revisions that the store has already. It only goes
// forward, and a session may start at any of them.
type overlap uint8

const (
	// repeatDue: the store's last change must come again, before any later revision.
	repeatDue overlap = iota
	// quiet: no change may come but that one, up to the store's revision.
	quiet
	// passed: the feed is beyond all that the store had. Until then the store is not written.
	passed
)

// A resumption is how a feed goes on from a store.
type resumption struct {
	// from is the feed's first revision.
	from    int64
	overlap overlap
	// expected is a sample of etcd's keys, until the store has got to its revision and been compared.
	// The sink is told of no write meanwhile.
	expected *sample
}

// proven reports whether etcd's history has been shown to be the store's.
func (r *resumption) proven() bool { return r.overlap == passed && r.expected == nil }

// feedFrom is for a feed that need not repeat the store's last change.
func (s *session) feedFrom(from int64) {
	s.from, s.overlap = from, quiet
	if from > s.last.upTo {
		s.overlap = passed
	}
}

// firstFed is where the feed starts for a store that is seeded up to rev.
func (s *session) firstFed(rev, compacted int64) int64 {
	// etcd would serve a compacted revision from history for a moment, where the next compaction
	// cancels a watch. But it tells no progress to one that starts in the future.
	if s.prefix == "" && rev <= max(1, compacted) {
		return rev + 1
	}
	return rev
}

// resumeSeeded is for a store that this session has seeded.
func (s *session) resumeSeeded() {
	compacted := max(s.start.compacted, s.store.Compacted())
	s.feedFrom(s.firstFed(s.last.upTo, compacted))
	if s.from == s.last.rev && s.from > max(1, compacted) {
		s.overlap = repeatDue
	}
}

// resume is for a store of an earlier session, or of an earlier process.
func (s *session) resume() error {
	last, compacted := s.last, s.start.compacted
	q := question{rev: max(compacted, last.upTo), prefix: s.prefix}
	if last.whole && last.rev > max(1, compacted) && last.upTo-last.rev <= maxRepeatedGap {
		s.from, s.overlap = last.rev, repeatDue
		if !s.state.unproven() {
			return nil
		}
		// Since an earlier process, there has been more time for a mix-up.
		return s.expect(q)
	}
	// If etcd has compacted further it refuses the feed, but a proxy with more history may not.
	from := last.upTo + 1
	if compacted <= last.upTo && s.prefix != "" {
		from = last.upTo
	}
	s.feedFrom(from)
	q.quietFrom, q.quietTo = last.rev+1, last.upTo
	return s.expect(q)
}

// expect samples etcd for checkSample.
func (s *session) expect(q question) (err error) {
	q.keys, err = s.store.someKeys(s.last.key)
	if err == nil {
		s.expected, err = sampleEtcd(s.ctx, s.link, q)
	}
	return err
}

// verify takes what the feed brings until the overlap is passed, and reports whether the store has that already.
func (s *session) verify(rev int64, events []*mvccpb.Event) (old bool, _ error) {
	changed := func() error {
		return divergence{fmt.Errorf("%w: revision %d has changed", errDiverged, min(rev, s.last.upTo)), s.start}
	}
	old = rev <= s.last.upTo
	switch {
	case !old || len(events) == 0:
	case rev != s.last.rev:
		return false, changed()
	case s.overlap == repeatDue:
		changes, err := changesOf(events)
		if err != nil {
			return false, err
		}
		if digest(changes) != s.last.digest {
			return false, changed()
		}
		s.overlap = quiet
	}
	if rev >= s.last.upTo {
		if s.overlap == repeatDue {
			return false, changed()
		}
		s.overlap = passed
	}
	return old, nil
}

// checkSample must follow each write to the store, before the sink hears of it.
func (s *session) checkSample() error {
	expected := s.expected
	if expected == nil || expected.rev > s.store.Rev() {
		return nil
	}
	s.expected = nil
	// It must not be cut short, or the store would go on unchecked.
	own, err := takeSample(context.Background(), s.store.Range, expected.question)
	if err != nil {
		return s.store.poison(err)
	}
	if own.count != expected.count || !slices.EqualFunc(own.kvs, expected.kvs, sameKV) {
		return divergence{fmt.Errorf("%w: the keys at revision %d have changed", errDiverged, expected.rev), s.start}
	}
	return nil
}

// continuesServed reports whether nothing in the store contradicts what the sink was served.
func (s *session) continuesServed() (bool, error) {
	served := s.served
	switch {
	case served.otherPrefix:
		// Two prefixes' changes cannot be compared. But a link ends when its member does.
		return s.link == s.lastLive.link, nil
	case served.upTo > 0 && s.store.lastChanged(served.upTo) > served.rev:
		return false, nil
	case served.whole && served.rev > max(1, s.store.Compacted()):
		held, err := s.store.markAt(served.upTo)
		return held.digest == served.digest, err
	case served.keys != nil:
		agrees, err := served.keys.agrees(s.store)
		s.store.continues = agrees
		return agrees, err
	}
	return true, nil
}
