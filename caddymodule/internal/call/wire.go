package call

import (
	"iter"

	"google.golang.org/protobuf/encoding/protowire"
)

// parts yields the fields of an encoded message that have a length, up to the first that is malformed.
func parts(msg []byte) iter.Seq2[protowire.Number, []byte] {
	return func(yield func(protowire.Number, []byte) bool) {
		for len(msg) > 0 {
			number, kind, size := protowire.ConsumeField(msg)
			if size < 0 {
				return
			}
			if _, _, tag := protowire.ConsumeTag(msg); kind == protowire.BytesType {
				if value, _ := protowire.ConsumeBytes(msg[tag:]); !yield(number, value) {
					return
				}
			}
			msg = msg[size:]
		}
	}
}

// surveyTxn counts the comparisons and steps of an encoded transaction, and reports whether any
// may write. It takes no memory. Decoding refuses what is malformed, or deeper than it looks.
func surveyTxn(txn []byte, depth int) (count int, writes bool) {
	const success, failure = 2, 3
	const put, deleteRange, nested = 2, 3, 4
	for list, item := range parts(txn) {
		if count++; list != success && list != failure {
			continue
		}
		for kind, step := range parts(item) {
			count, writes = count+1, writes || kind == put || kind == deleteRange
			if kind == nested && depth < protowire.DefaultRecursionLimit {
				more, alsoWrites := surveyTxn(step, depth+1)
				count, writes = count+more, writes || alsoWrites
			}
		}
	}
	return count, writes
}

// loginName is the name in an encoded AuthenticateRequest, which need not be UTF-8. Of several,
// the last counts.
func loginName(request []byte) (name string) {
	var last []byte
	for number, value := range parts(request) {
		if number == 1 {
			last = value
		}
	}
	return string(last)
}

// field returns as much as msg has of its first field, if that is a message with this
// number. etcd writes fields in order, and every response starts with its header.
func field(msg []byte, number protowire.Number) []byte {
	got, kind, n := protowire.ConsumeTag(msg)
	if got != number || kind != protowire.BytesType {
		return nil
	}
	size, m := protowire.ConsumeVarint(msg[n:])
	if m < 0 {
		return nil
	}
	value := msg[n+m:]
	return value[:min(size, uint64(len(value)))]
}

// readHeader decodes a ResponseHeader, as far as it is one.
func readHeader(header []byte) (cluster uint64, rev int64, term uint64) {
	var values [5]uint64
	for len(header) > 0 {
		number, kind, n := protowire.ConsumeTag(header)
		if n < 0 || kind != protowire.VarintType || int(number) >= len(values) {
			break
		}
		v, m := protowire.ConsumeVarint(header[n:])
		if m < 0 {
			break
		}
		values[number], header = v, header[n+m:]
	}
	return values[1], int64(values[3]), values[4]
}
