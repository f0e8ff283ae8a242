package inspect

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// A HotKey has the counts of the last 30 to 60 s. A range counts for its first key.
type HotKey struct {
	Key    keyspace.Text `json:"key"`
	Reads  int64         `json:"reads"`
	Writes int64         `json:"writes"`
	// Client is set if one has made far more of those than all others together.
	Client account.Name `json:"client,omitempty"`
}

// A Size is that of the live keys and values of one child of a prefix: all that share the next
// step of their path, up to and with its slash.
type Size struct {
	Prefix keyspace.Text `json:"prefix"`
	Keys   int64         `json:"keys"`
	Bytes  int64         `json:"bytes"`
	// Leaf says that Prefix is the child's only key.
	Leaf bool `json:"leaf"`
}

// A KeyList is the answer of GET /etcd/keys.
type KeyList struct {
	Hot   []HotKey `json:"hot"`
	Sizes []Size   `json:"sizes"`
	// Keys and Bytes are the sums of all children, also those that are left out.
	Keys      int64 `json:"keys"`
	Bytes     int64 `json:"bytes"`
	Truncated bool  `json:"truncated"`
}

// A KeyQuery has a Limit above 0, which is for each list.
type KeyQuery struct {
	Prefix string
	// Within, unless nil, has the only keys that may be shown or counted. Its ranges may overlap.
	Within []keyspace.Range
	Limit  int
	// NoSizes spares the scan of the keys.
	NoSizes bool
}

// ranges returns what the query covers, in order and without overlap.
func (q KeyQuery) ranges() (ranges []keyspace.Range) {
	rest := keyspace.Under(q.Prefix)
	if q.Within == nil {
		return []keyspace.Range{rest}
	}
	for _, r := range slices.SortedFunc(slices.Values(q.Within), func(a, b keyspace.Range) int { return cmp.Compare(a.Start, b.Start) }) {
		if both, ok := rest.Intersect(r); ok {
			if ranges, rest.Start = append(ranges, both), both.End; both.End == "" {
				break
			}
		}
	}
	return ranges
}

// Keys lists the hottest keys under a prefix, and its largest children.
func Keys(ctx context.Context, c *cluster.Cluster, q KeyQuery) (KeyList, error) {
	ranges := q.ranges()
	hot := slices.DeleteFunc(hotKeys(c), func(k HotKey) bool {
		return !slices.ContainsFunc(ranges, func(r keyspace.Range) bool { return r.Holds(string(k.Key)) })
	})
	list := KeyList{Hot: hot[:min(len(hot), q.Limit)], Sizes: []Size{}, Truncated: len(hot) > q.Limit}
	if q.NoSizes {
		return list, nil
	}
	keys, err := listing(ctx, c)
	if err != nil {
		return KeyList{}, err
	}

	largest := newRanking(q.Limit, func(a, b Size) int {
		if a.Bytes != b.Bytes {
			return cmp.Compare(b.Bytes, a.Bytes)
		}
		return cmp.Compare(a.Prefix, b.Prefix)
	})
	var child Size
	for _, r := range ranges {
		for e := range keys.In(r) {
			if name := childOf(q.Prefix, e.Key); child.Keys == 0 || name != child.Prefix {
				if child.Keys > 0 {
					largest.add(child)
				}
				child = Size{Prefix: name}
			}
			child.Keys, child.Bytes = child.Keys+1, child.Bytes+e.Size
			child.Leaf = len(e.Key) == len(child.Prefix)
			list.Keys, list.Bytes = list.Keys+1, list.Bytes+e.Size
		}
	}
	if child.Keys > 0 {
		largest.add(child)
	}
	var cut bool
	list.Sizes, cut = largest.result()
	list.Truncated = list.Truncated || cut
	return list, nil
}

// childOf returns a key up to the next slash after prefix. One that follows at once does not count,
// or the only child of the whole keyspace would mostly be "/".
func childOf(prefix, key string) keyspace.Text {
	from := min(len(prefix)+1, len(key))
	if i := strings.IndexByte(key[from:], '/'); i >= 0 {
		key = key[:from+i+1]
	}
	return keyspace.Text(key)
}

// hotKeys returns all, hottest first.
func hotKeys(c *cluster.Cluster) []HotKey {
	hot := []HotKey{}
	for _, k := range c.Clients.Heat.Keys() {
		hot = append(hot, HotKey{keyspace.Text(k.Key), k.Reads, k.Writes, k.Client})
	}
	slices.SortFunc(hot, func(a, b HotKey) int {
		return cmp.Or(cmp.Compare(b.Reads+b.Writes, a.Reads+a.Writes), cmp.Compare(a.Key, b.Key))
	})
	return hot
}

// listing returns every live key. It fails with mirror.ErrNoAnswer while the mirror is seeded.
func listing(ctx context.Context, c *cluster.Cluster) (mirror.Listing, error) {
	store, err := c.Mirror.Latest(ctx)
	if err != nil {
		return mirror.Listing{}, err
	}
	catalog, err := store.Catalog(ctx, "")
	if err != nil {
		return mirror.Listing{}, err
	}
	return catalog.Listing(), nil
}
