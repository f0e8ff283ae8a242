package index

const (
	arenaUnit = 8
	// arenaLargest is the size above which a string gets an allocation to itself.
	arenaLargest = 512
)

// An arena holds byte strings, which are not empty. The caller keeps each one's size.
type arena struct {
	// classes[n] holds the strings that take n+1 units.
	classes [arenaLargest / arenaUnit]sizeClass
	large   slab[[]byte]
}

type sizeClass struct {
	numbers numbering
	chunks  [][]byte
}

// class returns where strings of a size are kept, and the room that each has there.
func (a *arena) class(size int) (_ *sizeClass, room int) {
	n := (size - 1) / arenaUnit
	return &a.classes[n], (n + 1) * arenaUnit
}

func (a *arena) at(n uint32, size int) []byte {
	if size > arenaLargest {
		return *a.large.at(n)
	}
	c, room := a.class(size)
	return c.chunks[n/chunkSize][int(n%chunkSize)*room:][:size]
}

// add stores first and second as one string.
func (a *arena) add(first, second []byte) (n uint32) {
	size := len(first) + len(second)
	if size > arenaLargest {
		var own *[]byte
		n, own = a.large.take()
		*own = make([]byte, size)
	} else {
		c, room := a.class(size)
		n = c.numbers.take()
		if c.chunks = reaching(c.chunks, n); c.chunks[n/chunkSize] == nil {
			c.chunks[n/chunkSize] = make([]byte, chunkSize*room)
		}
	}
	stored := a.at(n, size)
	copy(stored[copy(stored, first):], second)
	return n
}

func (a *arena) remove(n uint32, size int) {
	if size > arenaLargest {
		a.large.put(n)
	} else if c, _ := a.class(size); c.numbers.put(n) {
		c.chunks[n/chunkSize] = nil
	}
}
