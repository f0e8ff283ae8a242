package wire

import (
	"bufio"
	"io"
	"slices"
	"sync"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// mergeLimit keeps a response of several revisions well under the 4 MiB that
	// clients accept by default.
	mergeLimit = 1 << 20
	// fragmentLimit is etcd's, with its default request size.
	fragmentLimit = 2 << 20
	// maxPreamble is the most that precedes a payload's data in a response.
	maxPreamble = 64
)

// A stream has a write buffer only while it writes, but a slow client makes that
// long. So a large one is taken only to gather many entries. What does not fit
// in a small one is written from where it is.
const (
	fewEntries  = 16
	smallBuffer = 512
)

var (
	smallBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, smallBuffer) }}
	largeBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 16<<10) }}
)

// An Entry is a response that waits to be written.
type Entry struct {
	ID      int64
	Payload *Payload
	// Taped, unless nil, is sent in place of the payload's data. It is that of earlier
	// payloads of the watch, and ends with this one's.
	Taped []byte
}

func (e Entry) size() int {
	if x := e.Payload.excerpt; x != nil {
		return x.size()
	}
	return max(len(e.Taped), len(e.Payload.Data))
}

// A responseWriter frames entries.
type responseWriter struct {
	out    *bufio.Writer
	origin upstream.Origin
}

// Write writes entries in order, in as few responses and writes as it can.
func Write(out io.Writer, origin upstream.Origin, entries []Entry) error {
	buffers := &largeBuffers
	if len(entries) <= fewEntries && !slices.ContainsFunc(entries, isLongExcerpt) {
		buffers = &smallBuffers
	}
	w := responseWriter{buffers.Get().(*bufio.Writer), origin}
	w.out.Reset(out)
	defer buffers.Put(w.out)
	defer w.out.Reset(nil)

	for len(entries) > 0 {
		first, n, size := entries[0], 1, entries[0].size()
		for ; n < len(entries) && first.Payload.Events; n++ {
			next := entries[n]
			if next.ID != first.ID || !next.Payload.Events || size+next.size() > mergeLimit {
				break
			}
			size += next.size()
		}
		if x := first.Payload.excerpt; x != nil && size > mergeLimit && x.view.Flags&Fragment != 0 {
			w.fragments(first)
		} else {
			w.preamble(entries[n-1].Payload.Rev, first.ID, false, size)
			for _, e := range entries[:n] {
				w.entry(e)
			}
		}
		entries = entries[n:]
	}
	return w.out.Flush()
}

func isLongExcerpt(e Entry) bool { return e.Payload.excerpt != nil && e.size() > smallBuffer }

func (w responseWriter) entry(e Entry) {
	switch {
	case e.Taped != nil:
		w.write(e.Taped)
	case e.Payload.excerpt == nil:
		w.write(e.Payload.Data)
	default:
		for ev := range e.Payload.excerpt.events {
			w.event(ev)
		}
	}
}

func (w responseWriter) event(e event) {
	if w.out.Available() < e.size() {
		_ = w.out.Flush()
	}
	w.write(e.append(w.out.AvailableBuffer()))
}

// write leaves errors to Flush, as bufio keeps the first.
func (w responseWriter) write(b []byte) { _, _ = w.out.Write(b) }

// preamble starts a response that goes on with size bytes of data.
func (w responseWriter) preamble(rev, id int64, fragment bool, size int) {
	var scratch [maxPreamble]byte
	head := w.appendHead(scratch[:0], rev, id, fragment)
	if w.out.Available() < 2*maxPreamble {
		_ = w.out.Flush()
	}
	w.write(append(rpc.AppendPrefix(w.out.AvailableBuffer(), len(head)+size), head...))
}

func (w responseWriter) appendHead(b []byte, rev, id int64, fragment bool) []byte {
	// A header is short enough for its length to be one byte.
	b = appendLength(b, fieldHeader, 0)
	start := len(b)
	b = appendVarint(b, fieldClusterID, w.origin.Cluster)
	b = appendVarint(b, fieldMemberID, w.origin.Member)
	b = appendVarint(b, fieldRevision, uint64(rev))
	b = appendVarint(b, fieldRaftTerm, w.origin.Term)
	b[start-1] = byte(len(b) - start)
	b = appendVarint(b, fieldWatchID, uint64(id))
	return appendVarint(b, fieldFragment, protowire.EncodeBool(fragment))
}

// fragments splits one revision between events, where etcd would.
func (w responseWriter) fragments(e Entry) {
	rev, left := e.Payload.Rev, e.size()
	room := fragmentLimit - len(w.appendHead(nil, rev, e.ID, false))
	if left >= room {
		room = fragmentLimit - len(w.appendHead(nil, rev, e.ID, true))
	}
	var fragment []event
	size := 0
	send := func() {
		left -= size
		w.preamble(rev, e.ID, left > 0, size)
		for _, ev := range fragment {
			w.event(ev)
		}
		fragment, size = fragment[:0], 0
	}
	for ev := range e.Payload.excerpt.events {
		if size > 0 && size+ev.size() >= room {
			send()
		}
		fragment, size = append(fragment, ev), size+ev.size()
	}
	send()
}
