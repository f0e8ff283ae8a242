package mirror

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// A Usage is what the keys under a prefix take at one moment.
type Usage struct {
	// Bytes is the size of the keys and values. It includes every write up to Revision, and every
	// write that was complete at CurrentAt.
	Bytes     int64
	Revision  int64
	CurrentAt time.Time
	// Floor is the mirror's.
	Floor int64
}

// A Gauge reads the present Usage, without waiting. It fills in the size that each key in sizes has
// at that same moment.
type Gauge func(sizes map[string]int64) Usage

// Gauge returns that of a prefix. The first use of a prefix waits for its Catalog.
func (m *Mirror) Gauge(ctx context.Context, prefix string) (Gauge, error) {
	store, err := m.Store()
	if err != nil {
		return nil, err
	}
	catalog, err := store.Catalog(ctx, prefix)
	if err != nil {
		return nil, err
	}
	return func(sizes map[string]int64) Usage {
		usage := Usage{CurrentAt: m.CurrentAt(), Revision: store.Rev(), Floor: m.Floor()}
		usage.Bytes = catalog.measure(sizes)
		return usage
	}, nil
}

// LeasesOutside returns the leases that hold a key outside a namespace, linearizably. It fails with
// ErrNoAnswer if the mirror lacks some of the cluster's keys.
func (m *Mirror) LeasesOutside(ctx context.Context, ns keyspace.Namespace) (map[int64]bool, error) {
	view, err := m.View(ctx)
	if err != nil || view.store.Prefix() != "" {
		return nil, ErrNoAnswer
	}
	catalog, err := view.store.Catalog(ctx, "")
	if err != nil {
		return nil, err
	}
	found, keys, inside := map[int64]bool{}, catalog.Listing(), keyspace.Under(string(ns))
	outside := []keyspace.Range{{End: inside.Start}}
	if inside.End != "" {
		outside = append(outside, keyspace.Range{Start: inside.End})
	}
	for _, r := range outside {
		for e := range keys.In(r) {
			if e.Lease != 0 {
				found[e.Lease] = true
			}
		}
	}
	return found, nil
}
