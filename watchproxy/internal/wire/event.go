package wire

import (
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// An event is one entry of a response's events, before it is encoded.
type event struct {
	deleted bool
	// kv and previous are rows as the watcher sees them. previous may be absent.
	kv, previous row
}

// A row is an encoded KeyValue. Its key is apart, so that a namespace can be taken off.
type row struct{ key, rest []byte }

func newRow(encoded []byte, strip int) row {
	if encoded == nil {
		return row{}
	}
	key, rest := mirror.SplitRow(encoded)
	return row{key[strip:], rest}
}

func (r row) absent() bool { return r.key == nil }

func (r row) size() int { return sizeField(len(r.key)) + len(r.rest) }

func (r row) append(b []byte) []byte {
	return append(append(appendLength(b, fieldKey, len(r.key)), r.key...), r.rest...)
}

func (e event) bodySize() int {
	size := sizeField(e.kv.size())
	if e.deleted {
		size += 2
	}
	if !e.previous.absent() {
		size += sizeField(e.previous.size())
	}
	return size
}

func (e event) size() int { return sizeField(e.bodySize()) }

func (e event) append(b []byte) []byte {
	body := e.bodySize()
	b = appendLength(slices.Grow(b, sizeField(body)), fieldEvents, body)
	if e.deleted {
		b = appendVarint(b, fieldEventType, uint64(mvccpb.Event_DELETE))
	}
	b = e.kv.append(appendLength(b, fieldKV, e.kv.size()))
	if !e.previous.absent() {
		b = e.previous.append(appendLength(b, fieldPrevKV, e.previous.size()))
	}
	return b
}
