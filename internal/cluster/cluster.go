// Package cluster is all that the proxy keeps for one etcd cluster. It outlives
// the configs that describe it.
package cluster

import (
	"context"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/lease"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// Config describes a cluster.
type Config struct {
	Upstream  upstream.Config
	MirrorDir string
	// Embedded is whether the endpoint is a member in this process.
	Embedded     bool
	StrictLeases bool
}

// A Cluster touches neither network nor disk before its first Configure.
type Cluster struct {
	Upstream *upstream.Upstream
	Auth     *authz.Authorizer
	Watches  *watchproxy.Proxy
	Leases   *lease.Service

	embedded atomic.Bool

	start   sync.Once
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a cluster that has no config yet.
func New(log *zap.Logger) *Cluster {
	c := &Cluster{Upstream: upstream.New(log)}
	c.Auth = authz.New(c.Upstream)
	c.Watches = watchproxy.New(c.Upstream, c.Auth, log)
	c.Leases = lease.New(c.Upstream, c.Watches, log)
	c.ctx, c.stop = context.WithCancel(context.Background())
	return c
}

// Configure puts cfg into effect, without disturbing what it leaves unchanged.
func (c *Cluster) Configure(cfg Config) {
	c.embedded.Store(cfg.Embedded)
	c.Watches.SetDir(cfg.MirrorDir)
	c.Upstream.Configure(cfg.Upstream)
	c.Leases.SetStrict(cfg.StrictLeases)
	c.start.Do(func() {
		c.running.Go(func() { c.Leases.Run(c.ctx) })
		c.running.Go(func() { c.Upstream.Run(c.ctx) })
		c.running.Go(func() { c.Watches.Run(c.ctx) })
	})
}

// Close stops everything, and waits for it.
func (c *Cluster) Close() {
	c.stop()
	c.running.Wait()
}

// Fault says why the proxy is not ready, or is nil.
func (c *Cluster) Fault() error {
	if fault := c.Upstream.Fault(); fault != nil {
		return fault
	}
	return c.Watches.Fault()
}
