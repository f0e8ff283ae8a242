package index

import (
	"encoding/binary"
	"iter"
)

const slabChunk = 1 << 12

// A slab holds records by number. It grows by chunks, so records never move and
// growth never copies. Number 0 is not used, and stands for none.
type slab[T any] struct {
	chunks []*[slabChunk]T
	last   uint32
	free   []uint32
}

func (s *slab[T]) at(n uint32) *T { return &s.chunks[n/slabChunk][n%slabChunk] }

// take returns a zero record.
func (s *slab[T]) take() (uint32, *T) {
	var n uint32
	if last := len(s.free) - 1; last >= 0 {
		n, s.free = s.free[last], s.free[:last]
	} else {
		s.last++
		if n = s.last; int(n/slabChunk) == len(s.chunks) {
			s.chunks = append(s.chunks, new([slabChunk]T))
		}
	}
	return n, s.at(n)
}

func (s *slab[T]) put(n uint32) {
	var zero T
	*s.at(n) = zero
	s.free = append(s.free, n)
}

const (
	arenaUnit  = 8
	arenaChunk = 1 << 14 // units
	// arenaLargest is the size above which a string gets an allocation to itself.
	arenaLargest = 512
)

// An arena holds byte strings. The caller keeps each one's size.
type arena struct {
	chunks []*[arenaChunk * arenaUnit]byte
	next   uint32
	// free[n] heads a list of the blocks of n units, linked through their bytes.
	free  [arenaLargest/arenaUnit + 1]uint32
	large slab[[]byte]
}

func units(size int) uint32 { return uint32(max(1, (size+arenaUnit-1)/arenaUnit)) }

func (a *arena) at(at uint32, size int) []byte {
	if size > arenaLargest {
		return *a.large.at(at)
	}
	return a.chunks[at/arenaChunk][at%arenaChunk*arenaUnit:][:size]
}

// add stores first and second as one string.
func (a *arena) add(first, second []byte) uint32 {
	size := len(first) + len(second)
	var at uint32
	switch n := units(size); {
	case size > arenaLargest:
		var own *[]byte
		at, own = a.large.take()
		*own = make([]byte, size)
	case a.free[n] != 0:
		at = a.free[n]
		a.free[n] = binary.LittleEndian.Uint32(a.at(at, arenaUnit))
	default:
		if end := uint32(len(a.chunks)) * arenaChunk; a.next+n > end {
			a.chunks = append(a.chunks, new([arenaChunk * arenaUnit]byte))
			a.next = max(1, end)
		}
		at = a.next
		a.next += n
	}
	stored := a.at(at, size)
	copy(stored[copy(stored, first):], second)
	return at
}

func (a *arena) remove(at uint32, size int) {
	if size > arenaLargest {
		a.large.put(at)
		return
	}
	binary.LittleEndian.PutUint32(a.at(at, arenaUnit), a.free[units(size)])
	a.free[units(size)] = at
}

// chained is how a table reaches the records that it holds.
type chained interface {
	hash(n uint32) uint32
	link(n uint32) *uint32
}

// A table is a hash table of record numbers, chained through the records. It
// grows one bucket at a time (linear hashing), so no insert stalls the others.
type table struct {
	buckets []uint32
	// mask covers every bucket. A hash that names a bucket not yet split off
	// belongs to the one in the lower half.
	mask  uint32
	count int
}

func (t *table) bucket(hash uint32) *uint32 {
	b := hash & t.mask
	if int(b) >= len(t.buckets) {
		b &= t.mask >> 1
	}
	return &t.buckets[b]
}

// first starts the chain in which a record with this hash would be.
func (t *table) first(hash uint32) uint32 {
	if t.count == 0 {
		return 0
	}
	return *t.bucket(hash)
}

func (t *table) add(records chained, n, hash uint32) {
	if t.count++; t.count > len(t.buckets) {
		t.split(records)
	}
	b := t.bucket(hash)
	*records.link(n), *b = *b, n
}

func (t *table) split(records chained) {
	fresh := uint32(len(t.buckets))
	t.buckets = append(t.buckets, 0)
	if fresh == 0 {
		return
	}
	if fresh > t.mask {
		t.mask = t.mask<<1 | 1
	}
	old := &t.buckets[fresh&(t.mask>>1)]
	n := *old
	for *old = 0; n != 0; {
		link, b := records.link(n), t.bucket(records.hash(n))
		n, *link, *b = *link, *b, n
	}
}

func (t *table) remove(records chained, n, hash uint32) {
	at := t.bucket(hash)
	for *at != n {
		at = records.link(*at)
	}
	*at = *records.link(n)
	if t.count--; t.count == 0 {
		*t = table{}
	}
}

// walk yields the records of buckets from to to. The one yielded may be removed.
func (t *table) walk(records chained, from, to int) iter.Seq[uint32] {
	return func(yield func(uint32) bool) {
		for b := from; b < min(to, len(t.buckets)); b++ {
			for n := t.buckets[b]; n != 0; {
				next := *records.link(n)
				if !yield(n) {
					return
				}
				n = next
			}
		}
	}
}
