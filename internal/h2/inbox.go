package h2

import "google.golang.org/grpc/mem"

// inboxes are pooled because garbage costs memory too: Go lets it grow to the size of all that is in
// use, which for a million watches that arrive through here would double what they take.
var inboxes = mem.NewTieredBufferPool(128, 512, 2<<10, 8<<10, 16<<10, 32<<10, 64<<10, 128<<10, 256<<10, 512<<10, 1<<20)

// An inbox is the bytes of a request that have come, and have not been read. An empty one holds no memory.
type inbox struct {
	buf *[]byte
	// start is how many of buf have been read.
	start int
}

func (b *inbox) len() int {
	if b.buf == nil {
		return 0
	}
	return len(*b.buf) - b.start
}

func (b *inbox) add(p []byte) {
	switch {
	case len(p) == 0:
		return
	case b.buf == nil || len(*b.buf)+len(p) > cap(*b.buf):
		larger := inboxes.Get(b.len() + len(p))
		*larger = (*larger)[:b.take(*larger)]
		b.buf = larger
	}
	*b.buf = append(*b.buf, p...)
}

func (b *inbox) take(p []byte) int {
	if b.buf == nil {
		return 0
	}
	n := copy(p, (*b.buf)[b.start:])
	if b.start += n; b.len() == 0 {
		b.drop()
	}
	return n
}

func (b *inbox) drop() {
	if b.buf != nil {
		inboxes.Put(b.buf)
	}
	*b = inbox{}
}
