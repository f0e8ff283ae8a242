package inspect

import (
	"cmp"
	"slices"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// A Watch is one that is open.
type Watch struct {
	Client   account.Name  `json:"client"`
	Key      keyspace.Text `json:"key"`
	RangeEnd keyspace.Text `json:"range_end"`
	// Revision is the last up to which it has been given its events.
	Revision int64 `json:"revision"`
}

// A WatchList is the answer of GET /etcd/watches.
type WatchList struct {
	Watches   []Watch `json:"watches"`
	Truncated bool    `json:"truncated"`
}

// A WatchQuery has a Limit above 0.
type WatchQuery struct {
	// Client is empty for all.
	Client account.Name
	// Range has a key that a watch must concern.
	Range keyspace.Range
	Limit int
}

// Watches lists the first that it comes to, by key.
func Watches(c *cluster.Cluster, q WatchQuery) WatchList {
	found := c.Watches.FindWatches(q.Client, q.Range, q.Limit+1)
	list := WatchList{make([]Watch, min(len(found), q.Limit)), len(found) > q.Limit}
	for i := range list.Watches {
		w := found[i]
		list.Watches[i] = Watch{w.Client, keyspace.Text(w.Key), keyspace.Text(w.End), w.Revision}
	}
	slices.SortFunc(list.Watches, func(a, b Watch) int { return cmp.Or(cmp.Compare(a.Key, b.Key), cmp.Compare(a.Client, b.Client)) })
	return list
}
