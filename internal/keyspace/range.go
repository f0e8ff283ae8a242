package keyspace

import (
	"fmt"
	"unicode/utf8"
)

// A Range is the keys from Start up to End. An empty End is no end, so the zero Range is the
// whole keyspace.
type Range struct{ Start, End string }

// RangeOf returns the Range of a key and a range end as they are on the wire.
func RangeOf(key, end []byte) Range {
	switch string(end) {
	case "":
		return Range{string(key), string(key) + Lowest}
	case Lowest:
		return Range{Start: string(key)}
	}
	return Range{string(key), string(end)}
}

// Under returns the Range of the keys that start with prefix.
func Under(prefix string) Range { return RangeOf(Prefix(prefix)) }

// Holds reports whether key is in the range.
func (r Range) Holds(key string) bool { return r.Start <= key && (r.End == "" || key < r.End) }

// Meets reports whether the range shares a key with one that is as on the wire.
func (r Range) Meets(key, end []byte) bool {
	if r.End != "" && string(key) >= r.End {
		return false
	}
	if len(end) == 0 {
		return string(key) >= r.Start
	}
	return string(end) == Lowest || string(end) > r.Start
}

// Intersect returns the keys that are in both ranges, and whether there can be any.
func (r Range) Intersect(other Range) (both Range, ok bool) {
	both = Range{max(r.Start, other.Start), r.End}
	if r.End == "" || other.End != "" && other.End < r.End {
		both.End = other.End
	}
	return both, both.End == "" || both.Start < both.End
}

// A Text is a key or a name that is to be shown to people. It holds any bytes.
type Text string

// String writes each byte that is not UTF-8 as \xNN.
func (t Text) String() string {
	if utf8.ValidString(string(t)) {
		return string(t)
	}
	var shown []byte
	for rest := string(t); rest != ""; {
		r, size := utf8.DecodeRuneInString(rest)
		if r == utf8.RuneError && size == 1 {
			shown = fmt.Appendf(shown, `\x%02x`, rest[0])
		} else {
			shown = append(shown, rest[:size]...)
		}
		rest = rest[size:]
	}
	return string(shown)
}

// MarshalText is String, so that JSON loses no byte without a trace.
func (t Text) MarshalText() ([]byte, error) { return []byte(t.String()), nil }
