package httpwatch

import (
	"encoding/json"
	"fmt"
	"io"
	"unicode/utf8"

	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// writeBytes is the size after which encoded items are written out, so that a
// large message is never in memory twice.
const writeBytes = 32 << 10

type item struct {
	Op          string  `json:"op"`
	Key         *string `json:"key,omitempty"`
	KeyBase64   []byte  `json:"key_base64,omitempty"`
	Value       *string `json:"value,omitempty"`
	ValueBase64 []byte  `json:"value_base64,omitempty"`
	Revision    int64   `json:"revision"`
}

func typeOf(u watchproxy.Update) string {
	if u.Snapshot {
		return "snapshot"
	}
	return "change"
}

// writeMessage writes a long poll's body, or an event's data, as one line. JSON
// escapes line breaks, so no key or value can end that line.
func writeMessage(w io.Writer, u watchproxy.Update) error {
	buf := fmt.Appendf(nil, `{"type":%q,"revision":%d,"items":[`, typeOf(u), u.Revision)
	for i, in := range u.Items {
		encoded, err := json.Marshal(itemOf(in))
		if err != nil {
			return err
		}
		if i > 0 {
			buf = append(buf, ',')
		}
		if buf = append(buf, encoded...); len(buf) >= writeBytes {
			if _, err := w.Write(buf); err != nil {
				return err
			}
			buf = buf[:0]
		}
	}
	_, err := w.Write(append(buf, "]}\n"...))
	return err
}

func itemOf(in watchproxy.Item) item {
	out := item{Op: "delete", Revision: in.Revision}
	if out.Key, out.KeyBase64 = textOrBytes(in.Key); !in.Deleted {
		out.Op = "put"
		out.Value, out.ValueBase64 = textOrBytes(in.Value)
	}
	return out
}

func textOrBytes(b []byte) (*string, []byte) {
	if utf8.Valid(b) {
		return new(string(b)), nil
	}
	return nil, b
}
