// Package cluster is all that the proxy keeps for one etcd cluster. It outlives
// the configs that describe it.
package cluster

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/standby"
	"github.com/caddyetcd/caddy-etcd/discovery"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/lease"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// Config describes a cluster.
type Config struct {
	Upstream upstream.Config
	// Discovery has a token if that, and not Upstream, says where the cluster is.
	// PeerTLS is then for asking its members.
	Discovery discovery.Client
	PeerTLS   upstream.TLS
	// SRV has a domain if that says where the cluster is.
	SRV SRV
	// Storage keeps the members' addresses, for discovery and for a standby.
	Storage standby.Storage

	// Mirror gets its Source from the rest.
	Mirror       mirror.Settings
	StrictLeases bool

	// Embedded is whether the endpoint is a member in this process.
	Embedded bool
	// Standby is nil unless this node may host a member.
	Standby *standby.Node
}

// A Cluster touches neither network nor disk before its first Configure.
type Cluster struct {
	Upstream *upstream.Upstream
	Auth     *authz.Authorizer
	Mirror   *mirror.Mirror
	Watches  *watchproxy.Proxy
	Leases   *lease.Service
	Clients  account.Book
	Meters   Meters

	log    *zap.Logger
	config atomic.Pointer[Config]

	start   sync.Once
	ctx     context.Context
	stop    context.CancelFunc
	running contain.Group
	loops   contain.Scope

	// source is what the running resolver was started for, and stopResolver ends
	// it. Calls of Configure do not overlap.
	source       source
	stopResolver func()

	// records is empty unless the source is SRV. The resolver and Configure both configure
	// the upstream, each under configuring.
	records     atomic.Pointer[records]
	configuring sync.Mutex
}

// A source is how a cluster's members are found.
type source struct {
	resolves  bool
	endpoints []upstream.Endpoint
	discovery discovery.Client
	peerTLS   upstream.TLS
	srv       SRV
}

// New returns a cluster that has no config yet.
func New(name string, log *zap.Logger) *Cluster {
	c := &Cluster{Upstream: upstream.New(log), Meters: newMeters(name), log: log, stopResolver: func() {}}
	c.Auth = authz.New(c.Upstream, &c.Clients.Logins)
	c.Mirror = mirror.New(c.Upstream, log)
	c.Watches = watchproxy.New(c.Upstream, c.Auth, c.Mirror)
	c.Leases = lease.New(c.Upstream, c.Mirror, log)
	c.config.Store(&Config{})
	c.records.Store(&records{})
	c.ctx, c.stop = context.WithCancel(c.loops.Context(context.Background()))
	return c
}

// Configure puts cfg into effect, without disturbing what it leaves unchanged.
func (c *Cluster) Configure(cfg Config) {
	src := source{cfg.Discovery.Token != "" || cfg.Standby != nil, cfg.Upstream.Endpoints, cfg.Discovery, cfg.PeerTLS, cfg.SRV}
	moved := !reflect.DeepEqual(src, c.source)
	if moved {
		c.stopResolver()
		c.records.Store(&records{})
	}
	if cfg.Discovery.Token != "" {
		cfg.Upstream.TokenKey = src.key()
	}
	cfg.Mirror.Source = fmt.Sprint(src.key(), " ", cfg.SRV)
	c.config.Store(&cfg)
	c.Mirror.Configure(cfg.Mirror)
	c.configureUpstream()
	c.source = src
	if moved && src.resolves {
		c.startResolver(func(ctx context.Context) { c.resolve(ctx, src) })
	} else if moved && src.srv.Domain != "" {
		c.startResolver(func(ctx context.Context) { c.followRecords(ctx, src.srv) })
	}
	c.Leases.SetStrict(cfg.StrictLeases)
	c.start.Do(func() {
		c.running.Essential(c.ctx, c.Upstream.Run)
		c.running.Essential(c.ctx, c.runMirror)
		c.running.Essential(c.ctx, c.Watches.Run)
		c.running.Essential(c.ctx, c.Auth.Run)
		c.running.Essential(c.ctx, c.Leases.Run)
	})
}

// runMirror feeds the watches. The mirror stops early only by a panic, and they must not then wait for it.
func (c *Cluster) runMirror(ctx context.Context) {
	err := contain.Do(func() error { return c.Mirror.Run(ctx, timedSink{c.Watches.Sink(), c.Meters.stopwatch}) })
	if ctx.Err() == nil {
		c.Watches.Fail(err)
	}
}

func (c *Cluster) configureUpstream() {
	c.configuring.Lock()
	defer c.configuring.Unlock()
	cfg := c.config.Load()
	up := cfg.Upstream
	if cfg.SRV.Domain != "" {
		up.Endpoints, up.Resolvers = c.records.Load().endpoints, cfg.SRV.Resolvers
	}
	c.Upstream.Configure(up)
}

// key names the source in storage, without giving its token away.
func (s source) key() string {
	return fmt.Sprintf("%.16x.json", sha256.Sum256(fmt.Append(nil, s.discovery.Token, s.endpoints)))
}

func (c *Cluster) startResolver(run func(context.Context)) {
	ctx, cancel := context.WithCancel(c.ctx)
	done := make(chan struct{})
	c.stopResolver = func() { cancel(); <-done }
	c.running.Essential(ctx, func(ctx context.Context) {
		defer close(done)
		run(ctx)
	})
}

func (c *Cluster) resolve(ctx context.Context, src source) {
	discovery.Resolver{
		Client: src.discovery, PeerTLS: src.peerTLS, Upstream: c.Upstream, Log: c.log,
		Memory: memory{c, "etcd/members/" + src.key()}, IDs: memory{c, "etcd/member-ids/" + src.key()},
		Hosted: func() string {
			if node := c.Standby(); node != nil {
				return node.PeerURL(src.discovery.Token)
			}
			return ""
		},
	}.Run(ctx)
}

// A memory is one key in the storage of whichever config is in effect.
type memory struct {
	cluster *Cluster
	key     string
}

func (m memory) Load(ctx context.Context) ([]byte, error) {
	return m.cluster.config.Load().Storage.Load(ctx, m.key)
}

func (m memory) Store(ctx context.Context, value []byte) error {
	return m.cluster.config.Load().Storage.Store(ctx, m.key, value)
}

// Scoped returns ctx for a loop that another owner runs, and without which the cluster is not ready.
func (c *Cluster) Scoped(ctx context.Context) context.Context { return c.loops.Context(ctx) }

// Standby is nil unless this node may host a member.
func (c *Cluster) Standby() *standby.Node { return c.config.Load().Standby }

// Disconnect ends a client's streams and waiting calls, returns how many there were, and closes its
// connections. They are told first, or the client would open its streams on them again.
func (c *Cluster) Disconnect(name account.Name) (ended int, known bool) {
	var its []*moving.Connection
	for conn := range moving.All() {
		if conn.Clients.CountsFor(&c.Clients, name) {
			conn.GoAway()
			its = append(its, conn)
		}
	}
	ended, known = c.Clients.Disconnect(name)
	for _, conn := range its {
		conn.Move()
	}
	return ended, known
}

// Close stops everything, and waits for it.
func (c *Cluster) Close() {
	c.stop()
	c.running.Wait()
}

// Fault says why a client would not be served now, or is nil.
func (c *Cluster) Fault() error {
	if fault := cmp.Or(c.loops.Fault(), c.records.Load().fault, c.Upstream.Fault()); fault != nil {
		return fault
	}
	if node := c.Standby(); node != nil {
		return cmp.Or(c.Watches.Fault(), node.Fault())
	}
	return c.Watches.Fault()
}

// Corruption is the one alarm that makes etcd not ready, or nil.
func (c *Cluster) Corruption() error {
	if slices.ContainsFunc(c.Upstream.Alarms(), func(a upstream.Alarm) bool { return a.Type == pb.AlarmType_CORRUPT.String() }) {
		return errors.New("alarm activated: CORRUPT")
	}
	return nil
}
