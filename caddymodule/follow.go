package caddymodule

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// An Update is a snapshot of a prefix, or all its changes in one revision.
type Update = watchproxy.Update

// An Item is a key's state in an Update.
type Item = watchproxy.Item

// Follow calls f with a snapshot of the keys under prefix, then with every change
// in order, and with a fresh snapshot whenever the history in between is gone. It
// returns when f fails or ctx ends. An empty cluster is the default one.
//
// It reads the mirror, so it adds no watch on etcd, and f may be as slow as it
// likes. An update's Items are f's own, to keep or change. Get the App from
// ctx.App("etcd") in Provision, and call Follow from a goroutine that ends in Cleanup.
func (a *App) Follow(ctx context.Context, cluster, prefix string, f func(Update) error) error {
	c, err := a.cluster(cluster)
	if err == nil {
		err = c.mirrors("Follow", prefix)
	}
	if err != nil {
		return err
	}
	key, end := keyspace.Prefix(prefix)
	return c.shared.Watches.FollowEach(ctx, watchproxy.Selection{Key: key, End: end}, f)
}
