package mirror

import (
	"fmt"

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

// A resumption is how a feed goes on from a store.
type resumption struct {
	from int64
	// repeats is whether the store's last change is still to come again.
	repeats bool
	// verified is whether the feed is past all that the store has.
	verified bool
	// expected is a sample of etcd's keys, until the store has got to its revision and been compared.
	expected *sample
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
	from := s.firstFed(s.last.upTo, compacted)
	s.resumption = resumption{from: from, repeats: s.last.rev == from && from > max(1, compacted), verified: from > s.last.upTo}
}

// resume is for a store of an earlier session, or of an earlier process.
func (s *session) resume() error {
	last, compacted := s.last, s.start.compacted
	q := question{rev: max(compacted, last.upTo), prefix: s.prefix}
	if last.whole && last.rev > max(1, compacted) && last.upTo-last.rev <= maxRepeatedGap {
		if s.resumption = (resumption{from: last.rev, repeats: true}); !s.unproven {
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
	s.resumption = resumption{from: from, verified: from > last.upTo}
	q.quietFrom, q.quietTo = last.rev+1, last.upTo
	return s.expect(q)
}

// expect samples etcd for checkSample.
func (s *session) expect(q question) (err error) {
	if q.keys, err = s.store.someKeys(s.last.key); err == nil {
		s.expected, err = sampleEtcd(s.ctx, s.link, q)
	}
	return err
}

// verify takes what the feed brings until it is verified, and reports whether the store has that already.
func (s *session) verify(rev int64, events []*mvccpb.Event) (old bool, _ error) {
	changed := func() error {
		return divergence{fmt.Errorf("%w: revision %d has changed", errDiverged, min(rev, s.last.upTo)), s.start}
	}
	old = rev <= s.last.upTo
	switch {
	case !old || len(events) == 0:
	case rev != s.last.rev:
		return false, changed()
	case s.repeats:
		changes, err := changesOf(events)
		if err != nil {
			return false, err
		}
		if s.repeats = digest(changes) != s.last.digest; s.repeats {
			return false, changed()
		}
	}
	if s.verified = rev >= s.last.upTo; s.verified && s.repeats {
		return false, changed()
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
	return s.placed(expected.compare(s.store))
}

// continuesServed reports whether nothing in the store contradicts what the sink was served.
func (s *session) continuesServed() (bool, error) {
	served := s.served
	switch {
	case s.rescoped:
		// Two prefixes' changes cannot be compared. But a link ends when its member does.
		return s.link == s.lastLive, nil
	case served.upTo > 0 && s.store.lastChanged(served.upTo) > served.rev:
		return false, nil
	case served.whole && served.rev > max(1, s.store.Compacted()):
		held, err := s.store.markAt(served.upTo)
		return held.digest == served.digest, err
	case s.servedKeys != nil:
		agrees, err := s.servedKeys.agrees(s.store)
		s.store.continues = agrees
		return agrees, err
	}
	return true, nil
}
