package httpwatch

import (
	"unicode/utf8"

	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// A message is a long poll's body, or an event's data. JSON escapes line breaks,
// so no key or value can end an event's line.
type message struct {
	Type     string `json:"type"`
	Revision int64  `json:"revision"`
	Items    []item `json:"items"`
}

type item struct {
	Op          string  `json:"op"`
	Key         *string `json:"key,omitempty"`
	KeyBase64   []byte  `json:"key_base64,omitempty"`
	Value       *string `json:"value,omitempty"`
	ValueBase64 []byte  `json:"value_base64,omitempty"`
	Revision    int64   `json:"revision"`
}

func messageOf(u watchproxy.Update) message {
	m := message{Type: "change", Revision: u.Revision, Items: make([]item, len(u.Items))}
	if u.Snapshot {
		m.Type = "snapshot"
	}
	for i, in := range u.Items {
		out := item{Op: "delete", Revision: in.Revision}
		if out.Key, out.KeyBase64 = textOrBytes(in.Key); !in.Deleted {
			out.Op = "put"
			out.Value, out.ValueBase64 = textOrBytes(in.Value)
		}
		m.Items[i] = out
	}
	return m
}

func textOrBytes(b []byte) (*string, []byte) {
	if utf8.Valid(b) {
		return new(string(b)), nil
	}
	return nil, b
}
