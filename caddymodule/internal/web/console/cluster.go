package console

import (
	"context"
	"errors"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/inspect"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

const (
	// inspectionLife is how long the members' answers are shared. Each costs a connection to every member.
	inspectionLife = 2 * time.Second
	// maxRows bounds every list.
	maxRows = 200
	// maxLeaseKeys bounds the keys, and the locks, that are listed for one lease.
	maxLeaseKeys = 10
)

// overview asks etcd nothing and scans only the leases, so it can be polled.
func (c *Console) overview(call call) error {
	return writeJSON(call.w, struct {
		// Time is the proxy's, in milliseconds, so that rates do not depend on the network.
		Time    int64           `json:"time"`
		Status  cluster.Status  `json:"status"`
		Traffic inspect.Traffic `json:"traffic"`
	}{time.Now().UnixMilli(), c.cluster.Status(), inspect.TrafficOf(c.cluster)})
}

func (c *Console) members(call call) error {
	status, err := c.inspection.Get(call.Context(), inspectionLife, c.cluster.Inspect)
	if err != nil {
		return err
	}
	return writeJSON(call.w, struct {
		Members []cluster.Member `json:"members"`
	}{status.Members})
}

// A list is some rows, and whether there are more.
type list[T any] struct {
	Rows      []T  `json:"rows"`
	Truncated bool `json:"truncated"`
}

// convert never returns nil, which would be null in JSON.
func convert[From, To any](from []From, f func(From) To) []To {
	to := make([]To, len(from))
	for i, each := range from {
		to[i] = f(each)
	}
	return to
}

// The rows are inspect's, with their keys as wireKeys.
type (
	clientRow struct {
		inspect.Client
		HotKey wireKey `json:"hot_key,omitempty"`
	}
	watchRow struct {
		inspect.Watch
		Key      wireKey `json:"key"`
		RangeEnd wireKey `json:"range_end"`
	}
	leaseRow struct {
		inspect.Lease
		Keys  []wireKey `json:"keys"`
		Locks []lockRow `json:"locks"`
	}
	lockRow struct {
		inspect.Lock
		Name wireKey `json:"name"`
	}
)

func (c *Console) clients(ctx context.Context, call call) (list[clientRow], error) {
	order, orderErr := call.text("order")
	match, matchErr := call.text("match")
	if err := errors.Join(orderErr, matchErr); err != nil {
		return list[clientRow]{}, err
	}
	if !inspect.Order(order).Valid() {
		return list[clientRow]{}, refuse(http.StatusBadRequest, "Clients cannot be sorted by %q. Choose a column.", order)
	}
	_, hidden := c.gate.readable(ctx, call.visitor, keyspace.Range{})
	found := inspect.Clients(c.cluster, inspect.ClientQuery{Limit: maxRows, Order: inspect.Order(order), Match: match})
	return list[clientRow]{convert(found.Clients, func(client inspect.Client) clientRow {
		if hidden != nil {
			client.HotKey = ""
		}
		return clientRow{client, wireKey(client.HotKey)}
	}), found.Truncated}, nil
}

// watches lists those of a client, and those that concern a key or else a prefix.
func (c *Console) watches(ctx context.Context, call call) (list[watchRow], error) {
	client, clientErr := call.text("client")
	key, keyErr := call.text("key")
	prefix, prefixErr := call.text("prefix")
	// A watch may be on a wider range than the one asked about.
	_, hidden := c.gate.readable(ctx, call.visitor, keyspace.Range{})
	if err := errors.Join(clientErr, keyErr, prefixErr, hidden); err != nil {
		return list[watchRow]{}, err
	}
	q := inspect.WatchQuery{Client: account.Name(client), Range: keyspace.Under(prefix), Limit: maxRows}
	if key != "" {
		q.Range = keyspace.RangeOf([]byte(key), nil)
	}
	found := inspect.Watches(c.cluster, q)
	return list[watchRow]{convert(found.Watches, func(w inspect.Watch) watchRow {
		return watchRow{w, wireKey(w.Key), wireKey(w.RangeEnd)}
	}), found.Truncated}, nil
}

func (c *Console) leases(ctx context.Context, call call) (list[leaseRow], error) {
	client, err := call.text("client")
	_, hidden := c.gate.readable(ctx, call.visitor, keyspace.Range{})
	if err := errors.Join(err, hidden); err != nil {
		return list[leaseRow]{}, err
	}
	found, err := inspect.Leases(ctx, c.cluster, account.Name(client), maxRows)
	return list[leaseRow]{convert(found.Leases, func(l inspect.Lease) leaseRow {
		keys := convert(l.Keys[:min(len(l.Keys), maxLeaseKeys)], func(key keyspace.Text) wireKey { return wireKey(key) })
		locks := convert(l.Locks[:min(len(l.Locks), maxLeaseKeys)], func(lock inspect.Lock) lockRow { return lockRow{lock, wireKey(lock.Name)} })
		return leaseRow{l, keys, locks}
	}), found.Truncated}, err
}

func (c *Console) disconnect(call call) error {
	client, err := call.required("client")
	if err != nil {
		return err
	}
	ended, known := c.cluster.Disconnect(account.Name(client))
	if !known {
		return refuse(http.StatusNotFound, "This proxy has no client of that name. It may be connected to another.")
	}
	call.Log.Info("the console disconnected a client", zap.String("client", client), zap.Int("ended", ended),
		zap.String("user", call.visitor.user), zap.String("caddy_user", call.CaddyUser), zap.String("client_ip", call.ClientIP))
	return writeJSON(call.w, struct {
		Ended int `json:"ended"`
	}{ended})
}
