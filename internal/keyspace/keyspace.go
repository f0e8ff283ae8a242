// Package keyspace has etcd's conventions for key ranges, and maps ranges into
// a namespace.
package keyspace

import (
	"bytes"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Lowest is the first key. As a range end, it means that the range has no end.
const Lowest = "\x00"

// Prefix returns the range of the keys that start with prefix, as on the wire.
func Prefix(prefix string) (key, end []byte) {
	if prefix == "" {
		return []byte(Lowest), []byte(Lowest)
	}
	return []byte(prefix), []byte(clientv3.GetPrefixRangeEnd(prefix))
}

// Inverted reports whether a range ends at or before its first key.
func Inverted(key, end []byte) bool {
	return len(end) > 0 && string(end) != Lowest && bytes.Compare(key, end) >= 0
}

// A Namespace is a prefix that its users never see. The empty one is the whole
// keyspace.
type Namespace string

// Key returns where key is stored. An empty key stays empty, so that etcd
// refuses it.
func (n Namespace) Key(key []byte) []byte {
	if n == "" || len(key) == 0 {
		return key
	}
	return slices.Concat([]byte(n), key)
}

// Range returns where the range from key to end is stored.
func (n Namespace) Range(key, end []byte) (storedKey, storedEnd []byte) {
	if n != "" && string(end) == Lowest {
		_, end = Prefix(string(n))
		return n.Key(key), end
	}
	return n.Key(key), n.Key(end)
}

// Holds reports whether a stored key is in the namespace.
func (n Namespace) Holds(stored []byte) bool {
	return bytes.HasPrefix(stored, []byte(n))
}

// Covers reports whether every key of a stored range, as on the wire, is in the namespace.
func (n Namespace) Covers(key, end []byte) bool {
	if n == "" || len(end) == 0 || !n.Holds(key) {
		return n.Holds(key)
	}
	_, last := Prefix(string(n))
	return string(last) == Lowest || string(end) != Lowest && bytes.Compare(end, last) <= 0
}

// Strip returns a stored key as the namespace's users know it.
func (n Namespace) Strip(stored []byte) []byte {
	return bytes.TrimPrefix(stored, []byte(n))
}
