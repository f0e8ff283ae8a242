// Package caddymodule ties the proxy to Caddy: the etcd app, its handlers, its
// admin routes and metrics, and their Caddyfile syntax.
package caddymodule

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// defaultCluster is the name of the unnamed etcd block.
const defaultCluster = "default"

func init() {
	caddy.RegisterModule(App{})
}

// App connects to etcd clusters, and keeps a mirror of each. Connections and
// mirrors belong to a cluster's name, and outlive reloads.
type App struct {
	// Clusters by name. Handlers use "default" unless they name another.
	Clusters map[string]*Cluster `json:"clusters,omitempty"`

	ctx caddy.Context
}

// CaddyModule returns the Caddy module information.
func (App) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "etcd", New: func() caddy.Module { return new(App) }}
}

// Provision checks the config. It opens no connection and writes no file.
func (a *App) Provision(ctx caddy.Context) error {
	a.ctx = ctx
	dataDirs := map[string]string{}
	err := a.each(func(name string, c *Cluster) error {
		if err := c.provision(name, ctx); err != nil || c.dataDir == "" {
			return err
		}
		if other, taken := dataDirs[c.dataDir]; taken {
			return fmt.Errorf("data_dir %s is also that of etcd %q", c.dataDir, other)
		}
		dataDirs[c.dataDir] = name
		return nil
	})
	if err := errors.Join(err, registerMetrics(ctx)); err != nil {
		return err
	}
	site.ReserveDescriptors(ctx)
	return nil
}

// Start runs the self-test, and offers this config to each cluster. It does not wait for etcd.
func (a *App) Start() error {
	if err := selfTest(a.ctx); err != nil {
		return err
	}
	return a.each(func(_ string, c *Cluster) error { return c.start() })
}

// Stop does nothing, as handlers may still be serving. Cleanup follows it.
func (*App) Stop() error { return nil }

// Cleanup withdraws this config, and closes what no other config uses.
func (a *App) Cleanup() error {
	var errs []error
	for _, c := range a.Clusters {
		if c != nil {
			errs = append(errs, c.cleanup())
		}
	}
	return errors.Join(errs...)
}

func (a *App) each(f func(name string, c *Cluster) error) error {
	for _, name := range slices.Sorted(maps.Keys(a.Clusters)) {
		err := errNoSource
		if c := a.Clusters[name]; c != nil {
			err = f(name, c)
		}
		if err != nil {
			return fmt.Errorf("etcd %q: %w", name, err)
		}
	}
	return nil
}

// clusterMirroring returns the cluster of a name, for a feature that needs the keys under a prefix.
func clusterMirroring(ctx caddy.Context, name, feature, prefix string) (*sharedCluster, error) {
	c, err := configOf(ctx, name)
	if err != nil {
		return nil, err
	}
	return c.shared, c.mirrors(feature, prefix)
}

func configOf(ctx caddy.Context, name string) (*Cluster, error) {
	app, err := ctx.App("etcd")
	if err != nil {
		return nil, err
	}
	if err := expand("cluster", &name); err != nil {
		return nil, err
	}
	return app.(*App).cluster(name)
}

func (a *App) cluster(name string) (*Cluster, error) {
	name = cmp.Or(name, defaultCluster)
	if c := a.Clusters[name]; c != nil && c.shared != nil {
		return c, nil
	}
	if len(a.Clusters) == 0 {
		return nil, errors.New("no etcd cluster is configured; add an etcd block to the global options")
	}
	return nil, fmt.Errorf("there is no etcd cluster named %q; the configured ones are %q", name, slices.Sorted(maps.Keys(a.Clusters)))
}

var (
	_ caddy.App          = (*App)(nil)
	_ caddy.Provisioner  = (*App)(nil)
	_ caddy.CleanerUpper = (*App)(nil)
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
