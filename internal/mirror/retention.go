package mirror

import (
	"slices"
	"sort"
	"time"
)

const (
	// A timeline has a point for each of so many parts of the history's time, or of its size.
	timeParts, sizeParts = 1000, 64
	// A compaction goes through all keys, so one that only trims the history waits until that is
	// this part too long, and takes this part more than it must of one that is too large.
	slackParts = 8
	// rowOverhead is about what a row takes on disk beside its key and value.
	rowOverhead = 64
)

// A timeline says when the store had which revision, and how much had been written by then. Events
// carry no time, so that is the only way to tell their age. It is a part of a kept store's manifest.
type timeline struct {
	// Points are in order, and there is always one.
	Points []point `json:"points"`
	// Written counts the bytes of history from the first point ever.
	Written   int64     `json:"written"`
	TrimmedAt time.Time `json:"trimmed_at"`
}

type point struct {
	At      time.Time `json:"at"`
	Rev     int64     `json:"revision"`
	Written int64     `json:"written"`
}

// newTimeline is for a store that has been seeded. All of its history counts as written now, and
// as large as its file.
func newTimeline(now time.Time, store *Store) timeline {
	size := store.backend.SizeInUse()
	return timeline{Points: []point{{now, store.Compacted(), 0}, {now, store.Rev(), size}}, Written: size}
}

// note is told the store's revision about once a second, and after each write.
func (t *timeline) note(now time.Time, rev int64, s *Settings) {
	last := t.Points[len(t.Points)-1]
	due := now.Sub(last.At) >= max(time.Second/10, s.History/timeParts) || t.Written-last.Written >= s.HistorySize/sizeParts
	if rev > last.Rev && due {
		t.Points = append(t.Points, point{now, rev, t.Written})
	}
	// Of the points that are too old or too far back, only the last matters.
	for len(t.Points) > 1 && (now.Sub(t.Points[1].At) >= s.History || t.Written-t.Points[1].Written > s.HistorySize) {
		t.Points = t.Points[1:]
	}
}

// trim returns the revision at which to compact a store, which may be the one at which it is. That
// is never beyond etcd's own compaction.
func (t *timeline) trim(now time.Time, compacted, etcds int64, s *Settings) int64 {
	if s.History == 0 || etcds <= compacted {
		return max(compacted, etcds)
	}
	// Nobody who has been away for less than History lacks a revision up to that of an older point.
	old := sort.Search(len(t.Points), func(i int) bool { return now.Sub(t.Points[i].At) < s.History }) - 1
	target := compacted
	if old >= 0 && (t.Points[old].Rev >= etcds || now.Sub(t.TrimmedAt) >= s.History/slackParts) {
		target = t.Points[old].Rev
	}
	if t.Written-t.Points[0].Written > s.HistorySize {
		fits := sort.Search(len(t.Points)-1, func(i int) bool { return t.Written-t.Points[i].Written <= s.HistorySize-s.HistorySize/slackParts })
		target = max(target, t.Points[fits].Rev)
	}
	if target = min(target, etcds); target <= compacted {
		return compacted
	}
	t.TrimmedAt = now
	first := sort.Search(len(t.Points), func(i int) bool { return t.Points[i].Rev > target }) - 1
	t.Points = slices.Delete(t.Points, 0, max(0, first))
	return target
}

// compact follows etcd's last compaction as far as the store has come, and the history allows. It
// needs s.mu.
func (s *session) compact() error {
	now, settings, store := time.Now(), s.settings.Load(), s.store
	s.timeline.note(now, store.Rev(), settings)
	etcds := store.Horizon()
	if s.compactTo <= store.Rev() {
		etcds = max(etcds, s.compactTo)
	}
	moved := etcds > store.Horizon()
	if rev := s.timeline.trim(now, store.Compacted(), etcds, settings); rev > store.Compacted() {
		if s.state.withSink() {
			s.sink.Compact(rev)
		}
		if err := store.Compact(rev); err != nil {
			return err
		}
	}
	store.horizon.Store(etcds)
	if moved {
		s.renewKnownPut()
	}
	return nil
}
