package watchproxy

import (
	"bufio"
	"io"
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
const fewEntries = 16

var (
	smallBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 512) }}
	largeBuffers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 16<<10) }}
)

// A responseWriter frames queued responses.
type responseWriter struct {
	out    *bufio.Writer
	origin upstream.Origin
}

// writeResponses writes entries in order, in as few writes as it can.
func writeResponses(out io.Writer, origin upstream.Origin, entries []entry) error {
	buffers := &largeBuffers
	if len(entries) <= fewEntries {
		buffers = &smallBuffers
	}
	w := responseWriter{buffers.Get().(*bufio.Writer), origin}
	w.out.Reset(out)
	defer buffers.Put(w.out)
	defer w.out.Reset(nil)

	for len(entries) > 0 {
		first, n, size := entries[0], 1, len(entries[0].data())
		for ; n < len(entries) && first.payload.events; n++ {
			next := entries[n]
			if next.id != first.id || !next.payload.events || size+len(next.data()) > mergeLimit {
				break
			}
			size += len(next.data())
		}
		if first.payload.fragment && size > mergeLimit {
			w.fragments(first)
		} else {
			w.preamble(entries[n-1].payload.rev, first.id, false, size)
			for _, e := range entries[:n] {
				w.write(e.data())
			}
		}
		entries = entries[n:]
	}
	return w.out.Flush()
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
func (w responseWriter) fragments(e entry) {
	data := e.payload.data
	room := fragmentLimit - len(w.appendHead(nil, e.payload.rev, e.id, false))
	if len(data) >= room {
		room = fragmentLimit - len(w.appendHead(nil, e.payload.rev, e.id, true))
	}
	for len(data) > 0 {
		size := 0
		for size < len(data) {
			_, _, n := protowire.ConsumeField(data[size:])
			if size > 0 && size+n >= room {
				break
			}
			size += n
		}
		w.preamble(e.payload.rev, e.id, size < len(data), size)
		w.write(data[:size])
		data = data[size:]
	}
}
