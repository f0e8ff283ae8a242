package index

import "slices"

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

// shrink undoes splits while the table is mostly empty. That moves records to earlier
// buckets, so a table that is walked in parts must not be shrunk.
func (t *table) shrink(records chained) {
	for len(t.buckets) > max(1, 2*t.count) {
		last := len(t.buckets) - 1
		n := t.buckets[last]
		if t.buckets = t.buckets[:last]; uint32(last) == t.mask>>1+1 {
			t.mask >>= 1
		}
		for n != 0 {
			link, b := records.link(n), t.bucket(records.hash(n))
			n, *link, *b = *link, *b, n
		}
	}
	if cap(t.buckets) > 4*len(t.buckets) {
		t.buckets = slices.Clone(t.buckets)
	}
}
