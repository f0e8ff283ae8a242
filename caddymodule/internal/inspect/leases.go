package inspect

import (
	"cmp"
	"context"
	"strconv"
	"strings"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/lease"
)

// maxLeaseKeys is how many keys, and how many locks, are listed for one lease.
const maxLeaseKeys = 100

// A Lease is one that was granted or renewed through this proxy within its TTL.
type Lease struct {
	// ID is in hexadecimal, as etcdctl shows it.
	ID     string       `json:"id"`
	Client account.Name `json:"client"`
	// TTL is the seconds that it has left since its last renewal here.
	TTL int64 `json:"ttl"`
	// Keys are the first of KeyCount.
	Keys     []keyspace.Text `json:"keys"`
	KeyCount int64           `json:"key_count"`
	Locks    []Lock          `json:"locks"`
}

// A Lock is a lock or an election that a lease holds or waits for. By etcd's recipe, each lease in
// the queue has the key <name>/<lease ID>, and the oldest key holds it.
type Lock struct {
	Name keyspace.Text `json:"name"`
	Held bool          `json:"held"`
}

// A LeaseList is the answer of GET /etcd/leases.
type LeaseList struct {
	Leases    []Lease `json:"leases"`
	Truncated bool    `json:"truncated"`
}

// Leases lists those of a client, or of all if that is empty, by ID. The limit is above 0.
func Leases(ctx context.Context, c *cluster.Cluster, client account.Name, limit int) (LeaseList, error) {
	best := newRanking(limit, func(a, b lease.Holding) int { return cmp.Compare(uint64(a.ID), uint64(b.ID)) })
	for holding := range c.Leases.Holdings() {
		if client == "" || holding.Client == client {
			best.add(holding)
		}
	}
	first, truncated := best.result()
	list, byID := LeaseList{make([]Lease, len(first)), truncated}, make(map[int64]*Lease, len(first))
	for i, h := range first {
		list.Leases[i] = Lease{ID: strconv.FormatUint(uint64(h.ID), 16), Client: h.Client, TTL: h.TTL, Keys: []keyspace.Text{}, Locks: []Lock{}}
		byID[h.ID] = &list.Leases[i]
	}
	if len(first) == 0 {
		return list, nil
	}
	keys, err := listing(ctx, c)
	if err != nil {
		return LeaseList{}, err
	}
	attachKeys(byID, keys)
	return list, nil
}

func attachKeys(leases map[int64]*Lease, keys mirror.Listing) {
	// oldest is the first create revision in each lock's queue.
	oldest := map[string]int64{}
	for e := range keys.In(keyspace.Range{}) {
		l := leases[e.Lease]
		if l == nil {
			continue
		}
		if l.KeyCount++; len(l.Keys) < maxLeaseKeys {
			l.Keys = append(l.Keys, keyspace.Text(e.Key))
		}
		name, queued := strings.CutSuffix(e.Key, "/"+strconv.FormatInt(e.Lease, 16))
		if !queued || len(l.Locks) == maxLeaseKeys {
			continue
		}
		if oldest[name] == 0 {
			oldest[name] = e.Created
			for rival := range keys.In(keyspace.Under(name + "/")) {
				oldest[name] = min(oldest[name], rival.Created)
			}
		}
		l.Locks = append(l.Locks, Lock{keyspace.Text(name), e.Created == oldest[name]})
	}
}
