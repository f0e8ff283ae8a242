package inspect

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// A Client is an account as it is shown.
type Client struct {
	Name        account.Name `json:"name"`
	Connections int64        `json:"connections"`
	// Streams includes the calls that wait for a lock or an election.
	Streams int64 `json:"streams"`
	Watches int64 `json:"watches"`
	Leases  int64 `json:"leases"`

	// Calls includes those that were refused, and Writes does not.
	Calls    int64            `json:"calls"`
	Writes   int64            `json:"writes"`
	Refused  int64            `json:"refused"`
	Refusals map[string]int64 `json:"refusals"`
	BytesIn  int64            `json:"bytes_in"`
	BytesOut int64            `json:"bytes_out"`

	// Rate is its calls a second, over the last 30 to 60 s.
	Rate float64 `json:"rate"`
	// HotKey is the hottest of the keys that it uses far more than other clients do, if any.
	HotKey keyspace.Text `json:"hot_key,omitempty"`
}

// A ClientList is the answer of GET /etcd/clients.
type ClientList struct {
	Clients   []Client `json:"clients"`
	Truncated bool     `json:"truncated"`
}

// An Order is the JSON name of the field that a ClientList is sorted by: by name from the least,
// and otherwise from the greatest. The empty one is "rate".
type Order string

type row struct {
	account.Statement
	leases int64
}

var measures = map[Order]func(row) float64{
	"name":        func(row) float64 { return 0 },
	"rate":        func(r row) float64 { return r.Rate },
	"connections": func(r row) float64 { return float64(r.Connections) },
	"streams":     func(r row) float64 { return float64(r.Streams) },
	"watches":     func(r row) float64 { return float64(r.Watches) },
	"leases":      func(r row) float64 { return float64(r.leases) },
	"calls":       func(r row) float64 { return float64(r.Calls) },
	"writes":      func(r row) float64 { return float64(r.Writes) },
	"refused":     func(r row) float64 { return float64(r.Refused.Sum()) },
	"bytes_in":    func(r row) float64 { return float64(r.BytesIn) },
	"bytes_out":   func(r row) float64 { return float64(r.BytesOut) },
}

// Valid reports whether there is such a field.
func (o Order) Valid() bool { return o == "" || measures[o] != nil }

// A ClientQuery has a Limit above 0, and a valid Order.
type ClientQuery struct {
	Limit int
	Order Order
	// Match is a part of the names that are wanted.
	Match string
}

// Clients lists the accounts.
func Clients(c *cluster.Cluster, q ClientQuery) ClientList {
	leases := map[account.Name]int64{}
	for holding := range c.Leases.Holdings() {
		leases[holding.Client]++
	}
	measure := measures[cmp.Or(q.Order, "rate")]
	best := newRanking(q.Limit, func(a, b row) int {
		if order := cmp.Compare(measure(b), measure(a)); order != 0 {
			return order
		} else if q.Order != "name" && a.Calls != b.Calls {
			return cmp.Compare(b.Calls, a.Calls)
		}
		return cmp.Compare(a.Name, b.Name)
	})
	for s := range c.Clients.Statements() {
		if strings.Contains(string(s.Name), q.Match) {
			best.add(row{s, leases[s.Name]})
		}
	}

	hottest := map[account.Name]keyspace.Text{}
	for _, k := range slices.Backward(hotKeys(c)) {
		hottest[k.Client] = k.Key
	}
	first, truncated := best.result()
	list := ClientList{make([]Client, len(first)), truncated}
	for i, r := range first {
		list.Clients[i] = Client{
			Name: r.Name, Connections: r.Connections, Streams: r.Streams, Watches: r.Watches, Leases: r.leases,
			Calls: r.Calls, Writes: r.Writes, Refused: r.Refused.Sum(), Refusals: r.Refused.ByReason(),
			BytesIn: r.BytesIn, BytesOut: r.BytesOut, Rate: math.Round(10*r.Rate) / 10, HotKey: hottest[r.Name],
		}
	}
	return list
}
