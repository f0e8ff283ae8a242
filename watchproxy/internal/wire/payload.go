// Package wire is the Watch service's messages as bytes. It encodes responses itself, so
// that any number of them can share one copy of an event.
package wire

import (
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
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

// A Payload is a response without its header and watch ID. It never changes, so any
// number of streams can queue the same one.
type Payload struct {
	// Rev is the header's revision.
	Rev int64
	// Data is encoded fields of WatchResponse.
	Data []byte
	// Events is whether it is events and nothing else.
	Events bool
	// excerpt, unless it is nil, stands for Data.
	excerpt *excerpt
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

// Created acknowledges a watch.
func Created(rev int64) *Payload { return &Payload{Rev: rev, Data: createdData} }

// Canceled answers a client's cancel.
func Canceled(rev int64) *Payload { return &Payload{Rev: rev, Data: canceledData} }

// Progress says how far a watch or a stream has got.
func Progress(rev int64) *Payload { return &Payload{Rev: rev} }

// Refused answers a create that made no watch.
func Refused(rev int64, why string) *Payload {
	return &Payload{Rev: rev, Data: appendString(slices.Concat(createdData, canceledData), fieldCancelReason, why)}
}

// Ended ends a watch for a reason of the proxy's own.
func Ended(rev int64, why string) *Payload {
	return &Payload{Rev: rev, Data: appendString(slices.Clone(canceledData), fieldCancelReason, why)}
}

// Compacted ends a watch whose history is gone. Like etcd's, it has no revision in its
// header.
func Compacted(compacted int64, why string) *Payload {
	data := appendVarint(slices.Clone(canceledData), fieldCompactRevision, uint64(compacted))
	return &Payload{Data: appendString(data, fieldCancelReason, why)}
}
