package authz

import (
	"bytes"
	"maps"
	"slices"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// A generation of readers ends at this age, or at this size in bytes.
	generationAge  = 30 * time.Second
	generationSize = 8 << 20
	// overhead is what a reader or a grant is reckoned to take, beside its text.
	overhead = 256
	// maxExact bounds a reader's grants for single ranges, and maxPrefixes those for prefixes.
	// Past either, all of that kind are forgotten.
	maxExact, maxPrefixes = 4096, 4096
	// maxPrefix is the longest prefix that is searched for.
	maxPrefix = 256
)

// memory holds the readers of two generations. One that is used moves to the young one, and
// the old one is dropped whole.
type memory struct {
	young, old map[upstream.Credential]*reader
	size       int
	// began is when the young one did, and answeredAt when etcd last said yes. Age is told by
	// those, so that the memory does not run out while etcd is away.
	began, answeredAt time.Time
}

// find returns nil unless who has been kept lately.
func (m *memory) find(who upstream.Credential) *reader { return m.young[who] }

func (m *memory) keep(who upstream.Credential) *reader {
	if m.size > generationSize || m.young == nil || m.answeredAt.Sub(m.began) > generationAge {
		*m = memory{young: map[upstream.Credential]*reader{}, old: m.young, began: time.Now()}
	}
	r := m.young[who]
	if r != nil {
		return r
	}
	r = new(reader)
	// Only prefixes are worth carrying over, as they took a search.
	if earlier := m.old[who]; earlier != nil {
		for _, g := range earlier.prefixes {
			m.charge(r.addPrefix(&grant{span: g.span, prefix: g.prefix, expires: g.expires}))
		}
	}
	m.young[who] = r
	m.charge(overhead + who.Size())
	return r
}

func (m *memory) charge(size int) { m.size += size }

// A span is a range as on the wire.
type span struct{ key, end string }

func (s span) keys() keyspace.Range { return keyspace.RangeOf([]byte(s.key), []byte(s.end)) }

func (s span) is(key, end []byte) bool { return s.key == string(key) && s.end == string(end) }

// A grant is a range that etcd has allowed a reader, or is being asked about.
type grant struct {
	span
	// batch stands in for span in a grant of several ranges, which are asked about together.
	batch []span
	// prefix is set in the grants of reader.prefixes.
	prefix  string
	expires time.Time
	// asking is nil unless a question is on its way, and is closed by the answer.
	asking chan struct{}
}

func prefixGrant(prefix string) *grant {
	key, end := keyspace.Prefix(prefix)
	return &grant{span: span{string(key), string(end)}, prefix: prefix}
}

// fresh reports whether g is still in use, and was asked about no earlier than since. g may be nil.
func (g *grant) fresh(since time.Time) bool {
	return g != nil && time.Until(g.expires) > 0 && !g.expires.Add(-lifetime).Before(since)
}

// A reader is what is known of one credential.
type reader struct {
	exact    map[span]*grant
	prefixes map[string]*grant
	// lengths are those of the prefixes, in rising order.
	lengths []int
	// unknown counts the ranges that were asked about singly, since the last fruitless search.
	unknown int
	// fruitless counts the searches since the last that found a prefix.
	fruitless int
	// searching is nil unless a search is under way, and is closed at its end.
	searching chan struct{}
}

// covering returns the widest grant that holds the range, or nil.
func (r *reader) covering(key, end []byte) *grant {
	if keyspace.Inverted(key, end) {
		return nil
	}
	shared := sharedPrefix(key, end)
	for _, length := range r.lengths {
		if length > len(shared) {
			break
		}
		if g := r.prefixes[string(shared[:length])]; g != nil {
			return g
		}
	}
	return r.exact[span{string(key), string(end)}]
}

// allowed reports whether etcd has allowed a grant that holds the range since some time. r may be nil.
func (r *reader) allowed(key, end []byte, since time.Time) bool {
	if r == nil {
		return false
	}
	g := r.covering(key, end)
	return g != nil && g.expires.After(since)
}

// withdraw drops the grants that a refusal contradicts: those that hold its range or, if it is the
// credential that was refused, all.
func (r *reader) withdraw(refused span, all bool) {
	keys := refused.keys()
	contradicted := func(s span) bool {
		both, _ := s.keys().Intersect(keys)
		return all || both == keys
	}
	maps.DeleteFunc(r.exact, func(s span, _ *grant) bool { return contradicted(s) })
	maps.DeleteFunc(r.prefixes, func(_ string, g *grant) bool { return contradicted(g.span) })
}

// addExact and addPrefix return the bytes that they add.
func (r *reader) addExact(s span, g *grant) int {
	if r.exact == nil || len(r.exact) >= maxExact {
		r.exact = map[span]*grant{}
	}
	r.exact[s] = g
	return overhead + len(s.key) + len(s.end)
}

func (r *reader) addPrefix(g *grant) int {
	if r.prefixes == nil || len(r.prefixes) >= maxPrefixes {
		r.prefixes, r.lengths = map[string]*grant{}, nil
	}
	r.prefixes[g.prefix] = g
	if i, found := slices.BinarySearch(r.lengths, len(g.prefix)); !found {
		r.lengths = slices.Insert(r.lengths, i, len(g.prefix))
	}
	return overhead + maxPrefix + len(g.key) + len(g.end)
}

func (r *reader) remove(g *grant) {
	for _, s := range append([]span{g.span}, g.batch...) {
		if r.exact[s] == g {
			delete(r.exact, s)
		}
	}
	if r.prefixes[g.prefix] == g {
		delete(r.prefixes, g.prefix)
	}
}

// sharedPrefix returns a start of key that every key of a range has. It is the longest, but for
// maxPrefix and for ranges that end among bytes of 0xff. The range must not be inverted.
func sharedPrefix(key, end []byte) []byte {
	switch {
	case string(end) == keyspace.Lowest:
		return nil
	case len(end) > 0:
		n := 0
		for n < len(key) && key[n] == end[n] {
			n++
		}
		// The end of a prefix's own range is that prefix with its last byte raised by one.
		if n < len(key) && bytes.Equal(end[n:], []byte{key[n] + 1}) {
			n++
		}
		key = key[:n]
	}
	return key[:min(len(key), maxPrefix)]
}
