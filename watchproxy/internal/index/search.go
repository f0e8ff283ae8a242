package index

import (
	"bytes"
	"hash/maphash"
)

// Searching goes in parts, between which the index may change. So its caller can let go
// of its lock, however many ranges hold a key, and however many watches share a range.

// A Search is how far the matching of one key has got. The zero value is the start.
type Search struct {
	// after is the last range looked at, as its key and end, or nil.
	after, afterEnd []byte
}

// Match appends the targets that hold key and have watches in the lane. It takes its
// work out of budget, and stops early if that runs out. Unless done, it is to be called
// again with the same search.
func (ix *Index) Match(found []Target, key []byte, lane Lane, search *Search, budget *int) (_ []Target, done bool) {
	*budget--
	if search.after == nil {
		if n := ix.findPoint(key, uint32(maphash.Bytes(seed, key))); n != 0 && ix.points.at(n).lanes[lane] != 0 {
			found = append(found, Target(n))
		}
	}
	s := stabbing{ix, key, lane, search, *budget, found}
	if done = s.descend(ix.root); done {
		*search = Search{}
	}
	*budget = s.budget
	return s.found, done
}

// A stabbing is one part of a search among the spans.
type stabbing struct {
	ix     *Index
	key    []byte
	lane   Lane
	search *Search
	budget int
	found  []Target
}

// descend goes through the subtree at n in order, and reports whether it got to the end.
func (s *stabbing) descend(n uint32) bool {
	ix := s.ix
	for ; n != 0; n = ix.spans.at(n).right {
		span := ix.spans.at(n)
		if compareEnds(s.key, ix.end(span.furthest)) >= 0 {
			break
		}
		if s.search.after != nil && ix.compareSpan(s.search.after, s.search.afterEnd, n) >= 0 {
			continue
		}
		if span.left != 0 && !s.descend(span.left) {
			return false
		}
		first, end := ix.bounds(n)
		if bytes.Compare(first, s.key) > 0 {
			break
		}
		if span.lanes[s.lane] != 0 && compareEnds(s.key, end) < 0 {
			s.found = append(s.found, Target(n)|isSpan)
		}
		if s.budget--; s.budget <= 0 {
			*s.search = Search{bytes.Clone(first), bytes.Clone(end)}
			return false
		}
	}
	return true
}

// Begin puts a lane's cursor on a target's first watch in it. The target may have gone
// since it was matched, and its name may even be another's.
func (ix *Index) Begin(t Target, lane Lane) {
	ix.cursors[lane] = 0
	if t&isSpan != 0 {
		if s := ix.spans.find(uint32(t &^ isSpan)); s != nil {
			ix.cursors[lane] = s.lanes[lane]
		}
	} else if p := ix.points.find(uint32(t)); p != nil {
		ix.cursors[lane] = p.lanes[lane]
	}
}

// Cursor is the watch that a lane's cursor is on, or 0 after the last. It moves on when
// that watch leaves the lane, and never comes to one that has joined since Begin.
func (ix *Index) Cursor(lane Lane) Ref { return ix.cursors[lane] }

// Advance moves a lane's cursor on.
func (ix *Index) Advance(lane Lane) { ix.cursors[lane] = ix.At(ix.cursors[lane]).after }
