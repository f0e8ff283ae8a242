// Package index finds the watches that a key concerns.
//
// It is built for tens of millions of them. Records refer to one another by
// number and hold no pointers, so the garbage collector never scans them, and
// watches on the same key or range share one copy of it. It does no I/O and no
// locking.
package index

import (
	"bytes"
	"hash/maphash"
	"iter"
)

// A Ref names a watch until it is removed. The zero Ref names none.
type Ref uint32

// A Target names a watched key or range while it has watches.
type Target uint32

const isSpan Target = 1 << 31

// A Lane is one of a target's lists of watches. Walking one lane costs nothing
// for the watches in the other.
type Lane uint8

// The lanes.
const (
	Live Lane = iota
	Short
	Long
	Aside
	// Lanes is how many there are.
	Lanes
)

type lanes [Lanes]Ref

// A Watch is one client's interest in a key or range.
type Watch struct {
	id int64
	// Next, Stream and Flags are the caller's.
	Next   int64
	Stream uint32

	// target is 0 once the watch has been retired.
	target        Target
	before, after Ref
	sameID        uint32

	Flags uint8
	lane  Lane
}

// ID is the watch's name in its Set.
func (w *Watch) ID() int64 { return w.id }

// Retired reports whether Retire was called.
func (w *Watch) Retired() bool { return w.target == 0 }

// Lane is the lane of a watch that is not retired.
func (w *Watch) Lane() Lane { return w.lane }

// A point is a watched key.
type point struct {
	lanes              lanes
	at, size           uint32
	hash, sameBucketAs uint32
}

// An Index holds watches. The zero value is empty.
type Index struct {
	watches slab[Watch]
	arena   arena

	points slab[point]
	byKey  table

	spans slab[span]
	root  uint32

	counts  [Lanes]int
	cursors lanes
}

// A Set is the watches of one stream, by ID. The zero value is empty.
type Set struct{ byID table }

// Len counts the set's watches, retired ones included.
func (s *Set) Len() int { return s.byID.count }

// Buckets is the end of the positions that Walk takes.
func (s *Set) Buckets() int { return len(s.byID.buckets) }

var seed = maphash.MakeSeed()

// hashID keeps neighbouring IDs in neighbouring buckets, without letting a
// client choose IDs that collide.
func hashID(id int64) uint32 { return uint32(maphash.Comparable(seed, id>>6)) + uint32(id) }

type watchChain Index

func (c *watchChain) hash(n uint32) uint32  { return hashID(c.watches.at(n).id) }
func (c *watchChain) link(n uint32) *uint32 { return &c.watches.at(n).sameID }

type pointChain Index

func (c *pointChain) hash(n uint32) uint32  { return c.points.at(n).hash }
func (c *pointChain) link(n uint32) *uint32 { return &c.points.at(n).sameBucketAs }

// At returns the record of a watch that has not been removed.
func (ix *Index) At(ref Ref) *Watch { return ix.watches.at(uint32(ref)) }

// Active is At for a Ref that may be out of date, or any up to Limit. It returns nil
// unless that names a watch that is not retired, which may be a later one.
func (ix *Index) Active(ref Ref) *Watch {
	if w := ix.watches.find(uint32(ref)); w != nil && !w.Retired() {
		return w
	}
	return nil
}

// Limit is above every Ref.
func (ix *Index) Limit() Ref { return Ref(len(ix.watches.chunks) * chunkSize) }

// Count is the number of watches in a lane.
func (ix *Index) Count(lane Lane) int { return ix.counts[lane] }

// Key returns the key of a watch that is not retired, or nil if it watches a range. It
// is valid until the index changes.
func (ix *Index) Key(ref Ref) []byte {
	t := ix.At(ref).target
	if t&isSpan != 0 {
		return nil
	}
	p := ix.points.at(uint32(t))
	return ix.arena.at(p.at, int(p.size))
}

// noEnd is a range end as on the wire.
var noEnd = []byte{0}

// Range returns the key and end, as on the wire, of a watch that is not retired. They are valid
// until the index changes.
func (ix *Index) Range(ref Ref) (key, end []byte) {
	t := ix.At(ref).target
	if t&isSpan == 0 {
		return ix.Key(ref), nil
	}
	if key, end = ix.bounds(uint32(t &^ isSpan)); len(end) == 0 {
		end = noEnd
	}
	return key, end
}

// Find returns the watch of a set that has this ID.
func (ix *Index) Find(set *Set, id int64) Ref {
	n := set.byID.first(hashID(id))
	for n != 0 && ix.watches.at(n).id != id {
		n = ix.watches.at(n).sameID
	}
	return Ref(n)
}

// Walk yields a set's watches at the positions from to to. The watch yielded
// may be removed.
func (ix *Index) Walk(set *Set, from, to int) iter.Seq2[Ref, *Watch] {
	return func(yield func(Ref, *Watch) bool) {
		for b := from; b < min(to, set.Buckets()); b++ {
			for n := set.byID.buckets[b]; n != 0; {
				w := ix.watches.at(n)
				next := w.sameID
				if !yield(Ref(n), w) {
					return
				}
				n = next
			}
		}
	}
}

// Add puts a watch with an unused ID into a set, and into the live lane. The key
// is not empty. An end is as on the wire: empty for a single key, and a zero
// byte for no end.
func (ix *Index) Add(set *Set, id int64, key, end []byte) (Ref, *Watch) {
	n, w := ix.watches.take()
	w.id = id
	set.byID.add((*watchChain)(ix), n, hashID(id))
	switch {
	case len(end) == 0:
		w.target = Target(ix.addPoint(key))
	case unbounded(end):
		w.target = Target(ix.addSpan(&ix.root, key, nil)) | isSpan
	default:
		w.target = Target(ix.addSpan(&ix.root, key, end)) | isSpan
	}
	ix.enter(Ref(n), w)
	return Ref(n), w
}

func (ix *Index) findPoint(key []byte, hash uint32) uint32 {
	n := ix.byKey.first(hash)
	for n != 0 {
		p := ix.points.at(n)
		if p.hash == hash && bytes.Equal(ix.arena.at(p.at, int(p.size)), key) {
			break
		}
		n = p.sameBucketAs
	}
	return n
}

func (ix *Index) addPoint(key []byte) uint32 {
	hash := uint32(maphash.Bytes(seed, key))
	if n := ix.findPoint(key, hash); n != 0 {
		return n
	}
	n, p := ix.points.take()
	*p = point{at: ix.arena.add(key, nil), size: uint32(len(key)), hash: hash}
	ix.byKey.add((*pointChain)(ix), n, hash)
	return n
}

func (ix *Index) lanes(t Target) *lanes {
	if t&isSpan != 0 {
		return &ix.spans.at(uint32(t &^ isSpan)).lanes
	}
	return &ix.points.at(uint32(t)).lanes
}

// SizeOf is the number of bytes that Add keeps of a key and an end.
func SizeOf(key, end []byte) int {
	if unbounded(end) {
		return len(key)
	}
	return len(key) + len(end)
}

func unbounded(end []byte) bool { return len(end) == 1 && end[0] == 0 }

// Size is SizeOf the key and end of a watch that is not retired.
func (ix *Index) Size(ref Ref) int { return SizeOf(ix.Range(ref)) }

func (ix *Index) enter(ref Ref, w *Watch) {
	ix.counts[w.lane]++
	first := &ix.lanes(w.target)[w.lane]
	w.before, w.after = 0, *first
	if *first != 0 {
		ix.At(*first).before = ref
	}
	*first = ref
}

func (ix *Index) leave(ref Ref, w *Watch) {
	ix.counts[w.lane]--
	if ix.cursors[w.lane] == ref {
		ix.cursors[w.lane] = w.after
	}
	if w.before != 0 {
		ix.At(w.before).after = w.after
	} else {
		ix.lanes(w.target)[w.lane] = w.after
	}
	if w.after != 0 {
		ix.At(w.after).before = w.before
	}
}

// Move puts a watch that is not retired into a lane.
func (ix *Index) Move(ref Ref, lane Lane) {
	if w := ix.At(ref); w.lane != lane {
		ix.leave(ref, w)
		w.lane = lane
		ix.enter(ref, w)
	}
}

// Retire stops a watch from matching anything. Its ID stays in use.
func (ix *Index) Retire(ref Ref) {
	w := ix.At(ref)
	if w.Retired() {
		return
	}
	ix.leave(ref, w)
	if n := uint32(w.target &^ isSpan); *ix.lanes(w.target) == (lanes{}) {
		if size := ix.Size(ref); w.target&isSpan != 0 {
			ix.removeSpan(&ix.root, n)
			ix.arena.remove(ix.spans.at(n).at, size)
			ix.spans.put(n)
		} else {
			ix.byKey.remove((*pointChain)(ix), n, ix.points.at(n).hash)
			ix.byKey.shrink((*pointChain)(ix))
			ix.arena.remove(ix.points.at(n).at, size)
			ix.points.put(n)
		}
	}
	w.target = 0
}

// Remove takes a watch out of its set, and out of the index.
func (ix *Index) Remove(set *Set, ref Ref) {
	ix.Retire(ref)
	set.byID.remove((*watchChain)(ix), uint32(ref), hashID(ix.At(ref).id))
	ix.watches.put(uint32(ref))
}
