package httpwatch

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	// Changes are encoded as they are written, so that they are never in memory twice:
	// through a buffer of up to writeBytes, and a long text in pieces of textBytes.
	writeBytes = 32 << 10
	textBytes  = 4 << 10
	// A snapshot has a buffer too, as Caddy's encode does not compress a reply whose first write is short.
	snapshotBytes = 4 << 10
)

// A header is a message's fields other than its items.
type header struct {
	kind   string
	cursor cursor
	stale  bool
}

// headerOf is for the update that the session's cursor has last moved past.
func (s *session) headerOf(u watchproxy.Update) header {
	h := header{"change", s.cursor, s.stale()}
	if u.Snapshot {
		h.kind = "snapshot"
	}
	return h
}

// writeMessage writes a long poll's body, or an event's data, as one line. JSON
// escapes line breaks, so no key or value can end that line.
func (s *session) writeMessage(w io.Writer, h header, u watchproxy.Update) error {
	defer s.follower.Release()
	size := sizeOf(u)
	for _, chunk := range s.follower.Encoded() {
		size += len(chunk)
	}
	if size > budget.Small {
		guard := guardStalls(w, stallWait, s.handler.snapshots.Starved, s.cutOff)
		defer guard.stop()
		w = guard
	}
	return writeUpdate(w, h, u, s.follower.Encoded())
}

// writeUpdate takes a snapshot's items from encoded, and changes from u.
func writeUpdate(w io.Writer, h header, u watchproxy.Update, encoded [][]byte) error {
	buffer := min(writeBytes, 128+2*sizeOf(u))
	if u.Snapshot {
		buffer = snapshotBytes
	}
	// out keeps its first error, and reports it at each later write.
	out := bufio.NewWriterSize(w, buffer)
	_, _ = fmt.Fprintf(out, `{"type":%q,"revision":%d,"cursor":"%s",`, h.kind, h.cursor.revision, h.cursor)
	if h.stale {
		_, _ = out.WriteString(`"stale":true,`)
	}
	_, _ = out.WriteString(`"items":[`)
	for _, chunk := range encoded {
		_, _ = out.Write(chunk)
	}
	for i, item := range u.Items {
		if i > 0 {
			_ = out.WriteByte(',')
		}
		if err := writeItem(out, item); err != nil {
			return err
		}
	}
	_, _ = out.WriteString("]}\n")
	return out.Flush()
}

// writeStored writes an item of a snapshot.
func writeStored(out *bufio.Writer, kv *mvccpb.KeyValue) {
	_ = writeItem(out, storedItem(kv))
}

func writeItem(out *bufio.Writer, item watchproxy.Item) error {
	if item.Deleted {
		_, _ = out.WriteString(`{"op":"delete"`)
		writeField(out, "key", item.Key)
	} else {
		_, _ = out.WriteString(`{"op":"put"`)
		writeField(out, "key", item.Key)
		writeField(out, "value", item.Value)
	}
	_, err := fmt.Fprintf(out, `,"revision":%d}`, item.Revision)
	return err
}

// writeField writes b as text if it is UTF-8, and otherwise as name_base64.
func writeField(out *bufio.Writer, name string, b []byte) {
	_, _ = out.WriteString(`,"`)
	_, _ = out.WriteString(name)
	if utf8.Valid(b) {
		_, _ = out.WriteString(`":"`)
		writeText(out, b)
	} else {
		_, _ = out.WriteString(`_base64":"`)
		encoder := base64.NewEncoder(base64.StdEncoding, out)
		_, _ = encoder.Write(b)
		_ = encoder.Close()
	}
	_ = out.WriteByte('"')
}

// verbatim marks the bytes that encoding/json leaves as they are, whatever is beside them.
var verbatim = func() (table [256]bool) {
	for c := ' '; c <= '~'; c++ {
		table[c] = !strings.ContainsRune(`"\<>&`, c)
	}
	return table
}()

// writeText writes the inside of a JSON string. Most keys and many values need no escape,
// and are spared json.Marshal's two copies.
func writeText(out *bufio.Writer, text []byte) {
	plain := 0
	for plain < len(text) && verbatim[text[plain]] {
		plain++
	}
	_, _ = out.Write(text[:plain])
	for rest := text[plain:]; len(rest) > 0; {
		n := min(len(rest), textBytes)
		for n < len(rest) && !utf8.RuneStart(rest[n]) {
			n++
		}
		quoted, _ := json.Marshal(string(rest[:n])) // A string cannot fail.
		_, _ = out.Write(quoted[1 : len(quoted)-1])
		rest = rest[n:]
	}
}
