package index

import "slices"

// chunkSize is how many records are allocated, and given back, together.
const chunkSize = 1 << 10

// A numbering hands out the numbers of records, and knows which chunks are in use. It
// fills the lowest chunk that has room, so that the higher ones fall empty. Number 0 is
// not used, and stands for none.
type numbering struct {
	chunks []occupancy
	// No chunk before lowest has room.
	lowest int
}

// An occupancy is which numbers of one chunk are taken: those below fresh, but for free.
type occupancy struct {
	fresh uint16
	free  []uint16
}

func (o *occupancy) taken() int { return int(o.fresh) - len(o.free) }

func (ns *numbering) take() uint32 {
	if ns.chunks == nil {
		ns.chunks = []occupancy{{fresh: 1}}
	}
	for ns.chunks[ns.lowest].taken() == chunkSize {
		if ns.lowest++; ns.lowest == len(ns.chunks) {
			ns.chunks = append(ns.chunks, occupancy{})
		}
	}
	o, first := &ns.chunks[ns.lowest], uint32(ns.lowest)*chunkSize
	if last := len(o.free) - 1; last >= 0 {
		n := o.free[last]
		o.free = o.free[:last]
		return first + uint32(n)
	}
	o.fresh++
	return first + uint32(o.fresh) - 1
}

// put takes a number back, and reports whether its chunk is now empty.
func (ns *numbering) put(n uint32) (empty bool) {
	ns.lowest = min(ns.lowest, int(n/chunkSize))
	o := &ns.chunks[n/chunkSize]
	if o.taken() == 1 {
		*o = occupancy{}
		return true
	}
	o.free = append(o.free, uint16(n%chunkSize))
	return false
}

// A slab holds records by number. They never move, and growth never copies them.
type slab[T any] struct {
	numbers numbering
	// A chunk is nil while none of its records is taken.
	chunks []*[chunkSize]T
}

func (s *slab[T]) at(n uint32) *T { return &s.chunks[n/chunkSize][n%chunkSize] }

// find is at for a number that may have been put back. The record is then nil or zero.
func (s *slab[T]) find(n uint32) *T {
	if s.chunks[n/chunkSize] == nil {
		return nil
	}
	return s.at(n)
}

// take returns a zero record.
func (s *slab[T]) take() (uint32, *T) {
	n := s.numbers.take()
	if s.chunks = reaching(s.chunks, n); s.chunks[n/chunkSize] == nil {
		s.chunks[n/chunkSize] = new([chunkSize]T)
	}
	return n, s.at(n)
}

func (s *slab[T]) put(n uint32) {
	var zero T
	if *s.at(n) = zero; s.numbers.put(n) {
		s.chunks[n/chunkSize] = nil
	}
}

// reaching extends a list of chunks to the one with number n.
func reaching[C any](chunks []C, n uint32) []C {
	needed := max(len(chunks), int(n/chunkSize)+1)
	return slices.Grow(chunks, needed-len(chunks))[:needed]
}
