package mirror

import (
	"hash/maphash"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
)

// Fields of mvccpb.KeyValue.
const (
	fieldKey            = 1
	fieldCreateRevision = 2
	fieldModRevision    = 3
)

// A Change is one event, in the form in which it is stored and sent.
type Change struct {
	Rev int64
	Key []byte
	// Row is the event's encoded mvccpb.KeyValue.
	Row     []byte
	Deleted bool
}

// SplitRow returns the key of an encoded mvccpb.KeyValue and the fields after
// it. The key of a row that this package made always comes first.
func SplitRow(row []byte) (key, rest []byte) {
	field, kind, n := protowire.ConsumeTag(row)
	if field != fieldKey || kind != protowire.BytesType {
		return nil, row
	}
	key, m := protowire.ConsumeBytes(row[n:])
	if m < 0 {
		return nil, row
	}
	return key, row[n+m:]
}

// changesOf converts the events of one revision.
func changesOf(events []*mvccpb.Event) ([]Change, error) {
	changes := make([]Change, len(events))
	for i, ev := range events {
		row, err := proto.Marshal(ev.Kv)
		if err != nil {
			return nil, err
		}
		changes[i] = Change{Rev: ev.Kv.ModRevision, Key: ev.Kv.Key, Row: row, Deleted: ev.Type == mvccpb.Event_DELETE}
	}
	return changes, nil
}

// A mark identifies a history by its last change.
type mark struct {
	// rev has that change, or is 0 if there is none. upTo is how far the history is known, which
	// is further only in a mirror of one prefix.
	rev, upTo int64
	digest    uint64
	// whole is whether digest covers all of rev, of which a compaction may have left only a part.
	whole bool
	// key is the last that is known to have been put, which may be before rev.
	key []byte
}

// advance moves the mark to a revision with these changes.
func (m *mark) advance(rev int64, changes []Change) {
	m.rev, m.upTo, m.digest, m.whole = rev, rev, digest(changes), true
	for _, c := range changes {
		if !c.Deleted {
			m.key = c.Key
		}
	}
}

var digestSeed = maphash.MakeSeed()

func digest(changes []Change) uint64 {
	var h maphash.Hash
	h.SetSeed(digestSeed)
	for _, c := range changes {
		_, _ = h.Write(c.Row)
	}
	return h.Sum64()
}

// Created reports whether a put is the first of its key's present life.
func (c Change) Created() bool {
	_, rest := SplitRow(c.Row)
	field, _, n := protowire.ConsumeTag(rest)
	if field != fieldCreateRevision {
		return false
	}
	created, _ := protowire.ConsumeVarint(rest[n:])
	return int64(created) == c.Rev
}
