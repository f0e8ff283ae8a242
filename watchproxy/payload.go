package watchproxy

import (
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// Field numbers of WatchResponse, ResponseHeader, Event and KeyValue.
const (
	fieldHeader          = 1
	fieldWatchID         = 2
	fieldCreated         = 3
	fieldCanceled        = 4
	fieldCompactRevision = 5
	fieldCancelReason    = 6
	fieldFragment        = 7
	fieldEvents          = 11

	fieldClusterID = 1
	fieldMemberID  = 2
	fieldRevision  = 3
	fieldRaftTerm  = 4

	fieldEventType = 1
	fieldKV        = 2
	fieldPrevKV    = 3

	fieldKey = 1
)

// A payload is a response without its header and watch ID. It never changes, so
// any number of streams can queue the same one.
type payload struct {
	// rev is the header's revision.
	rev int64
	// data is encoded fields of WatchResponse.
	data []byte
	// events is whether data is events and nothing else, and fragment whether
	// the watch lets them be split.
	events, fragment bool
}

// appendVarint appends a field, unless it has the default value.
func appendVarint(b []byte, field protowire.Number, v uint64) []byte {
	if v == 0 {
		return b
	}
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), v)
}

func appendString(b []byte, field protowire.Number, s string) []byte {
	if s == "" {
		return b
	}
	return protowire.AppendString(protowire.AppendTag(b, field, protowire.BytesType), s)
}

func appendLength(b []byte, field protowire.Number, size int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.BytesType), uint64(size))
}

// sizeField is the size of a length-delimited field whose tag takes one byte.
func sizeField(size int) int { return 1 + protowire.SizeBytes(size) }

var (
	createdData  = appendVarint(nil, fieldCreated, 1)
	canceledData = appendVarint(nil, fieldCanceled, 1)
)

func refusedPayload(rev int64, why string) *payload {
	return &payload{rev: rev, data: appendString(slices.Concat(createdData, canceledData), fieldCancelReason, why)}
}

// compactedPayload has no revision in its header, as etcd's has none.
func compactedPayload(compacted int64, why string) *payload {
	data := appendVarint(slices.Clone(canceledData), fieldCompactRevision, uint64(compacted))
	return &payload{data: appendString(data, fieldCancelReason, why)}
}

// A view is all that makes the same changes look different to two watches.
type view struct {
	flags watchFlags
	// strip is the length of the namespace.
	strip int
}

// An encoder makes the payloads of one revision, once for each view. Targets
// that match the same changes share them.
type encoder struct {
	store   *mirror.Store
	changes []mirror.Change
	runs    []run
	made    []viewPayload
}

type viewPayload struct {
	view    view
	payload *payload
}

func (e *encoder) use(runs []run) {
	if !slices.Equal(runs, e.runs) {
		e.runs, e.made = runs, e.made[:0]
	}
}

// payload returns nil if the store has failed. Its data is empty if the view
// filters out every change.
func (e *encoder) payload(v view) *payload {
	for _, made := range e.made {
		if made.view == v {
			return made.payload
		}
	}
	p := &payload{rev: e.changes[0].Rev, events: true, fragment: v.flags&flagFragment != 0}
	for _, r := range e.runs {
		for _, c := range e.changes[r.from:r.to] {
			if c.Deleted && v.flags&flagNoDelete != 0 || !c.Deleted && v.flags&flagNoPut != 0 {
				continue
			}
			var previous []byte
			if v.flags&flagPrevKV != 0 {
				var err error
				if previous, err = e.previous(c); err != nil {
					return nil
				}
			}
			p.data = appendEvent(p.data, c, previous, v.strip)
		}
	}
	e.made = append(e.made, viewPayload{v, p})
	return p
}

// previous returns the row before a change, or nil if the change is a creation.
func (e *encoder) previous(c mirror.Change) ([]byte, error) {
	if !c.Deleted && c.Created() {
		return nil, nil
	}
	kv, err := e.store.Previous(c.Key, c.Rev)
	if kv == nil {
		return nil, err
	}
	return proto.Marshal(kv)
}

func appendEvent(b []byte, c mirror.Change, previous []byte, strip int) []byte {
	row := stripRow(c.Row, strip)
	size := sizeField(len(row))
	if c.Deleted {
		size += 2
	}
	if previous != nil {
		previous = stripRow(previous, strip)
		size += sizeField(len(previous))
	}
	b = appendLength(slices.Grow(b, sizeField(size)), fieldEvents, size)
	if c.Deleted {
		b = appendVarint(b, fieldEventType, uint64(mvccpb.Event_DELETE))
	}
	b = append(appendLength(b, fieldKV, len(row)), row...)
	if previous != nil {
		b = append(appendLength(b, fieldPrevKV, len(previous)), previous...)
	}
	return b
}

// stripRow takes n bytes off the front of a row's key.
func stripRow(row []byte, n int) []byte {
	if n == 0 {
		return row
	}
	key, rest := mirror.SplitRow(row)
	stripped := appendLength(make([]byte, 0, len(row)), fieldKey, len(key)-n)
	return append(append(stripped, key[n:]...), rest...)
}
