package mirror

import "go.etcd.io/etcd/pkg/v3/traceutil"

// One revision can delete a key and then put it again: etcd allows that in a transaction whose
// delete has no end, or that nests. If mvcc is compacted at just that revision, it drops the row of
// the put, which its index still refers to. A compaction at any other revision does no harm. So
// mvcc is compacted at the last revision that is safe, and its next compaction takes the rest.

// Compact drops the history before rev.
func (s *Store) Compact(rev int64) error {
	safe, err := s.lastSafeToCompact(rev)
	if err != nil {
		return err
	}
	return s.guard(func() error {
		if safe > s.Compacted() {
			if _, err := s.kv.Compact(traceutil.TODO(), safe); err != nil {
				return s.poison(err)
			}
		}
		s.compacted.Store(rev)
		s.horizon.Store(max(rev, s.Horizon()))
		if s.gaps != nil {
			s.gaps.forgetBefore(rev)
		}
		return nil
	})
}

// lastSafeToCompact looks back from rev. It returns Compacted if no later revision is safe.
func (s *Store) lastSafeToCompact(rev int64) (int64, error) {
	var page Page
	for ; rev > s.Compacted(); rev-- {
		if err := s.ReadPage(&page, rev, rev+1); err != nil {
			return 0, err
		}
		if !putsADeletedKey(page.Changes) {
			break
		}
	}
	return rev, nil
}

func putsADeletedKey(changes []Change) bool {
	deleted := map[string]bool{}
	for _, c := range changes {
		if c.Deleted {
			deleted[string(c.Key)] = true
		} else if deleted[string(c.Key)] {
			return true
		}
	}
	return false
}
