// Package watchproxy serves etcd's Watch service from a mirror that one watch on
// the cluster keeps current.
//
// Its methods are for this module's own packages. Other Caddy modules follow a
// prefix through the etcd app; see the caddymodule package.
package watchproxy

import (
	"bytes"
	"cmp"
	"context"
	"runtime"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/authz"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
)

// maxShards is low because each shard reads history for itself.
const maxShards = 8

// A Proxy is the watches on one cluster's mirror.
type Proxy struct {
	up          *upstream.Upstream
	auth        *authz.Authorizer
	mirror      *mirror.Mirror
	hub         *hub.Hub
	connections *connections
	followers   followers
	rechecks    rechecks
}

// New returns a Proxy that does nothing until it runs, and m runs with its Sink.
func New(up *upstream.Upstream, auth *authz.Authorizer, m *mirror.Mirror) *Proxy {
	return &Proxy{
		up: up, auth: auth, mirror: m,
		hub:         hub.New(min(maxShards, max(2, runtime.GOMAXPROCS(0))), m.Floor),
		connections: &connections{open: map[uint64]*connection{}},
		followers:   followers{items: newItemPool()},
	}
}

// Sink is where the mirror is to report.
func (p *Proxy) Sink() mirror.Sink { return p.hub }

// Run serves the watches that are behind, and checks the provisional ones, until ctx ends.
func (p *Proxy) Run(ctx context.Context) { contain.Together(ctx, p.hub.Run, p.recheckWatches) }

// Fail ends every stream and refuses all later ones. It is for a mirror that has stopped for good.
func (p *Proxy) Fail(cause error) {
	p.hub.Wreck(status.Errorf(codes.Unavailable, "etcd_proxy: %s", status.Convert(cause).Message()))
}

// Fault says why watches are not served or the mirror is not following the cluster, or is nil.
func (p *Proxy) Fault() error { return cmp.Or(p.hub.Fault(), p.mirror.Fault()) }

// Stats returns the state of the watches.
func (p *Proxy) Stats() hub.Stats { return p.hub.Stats() }

// ownClient stands for the client of the proxy's own watches, such as a Follower's.
const ownClient account.Name = "proxy"

// A WatchInfo describes an open watch.
type WatchInfo struct {
	Client account.Name
	// Key and End are as on the wire, and as stored.
	Key, End []byte
	// Revision is the last up to which it has been queued its events.
	Revision int64
}

// FindWatches returns up to limit of the watches that concern a range. They are one client's,
// unless that is empty. It goes through all watches, in short steps.
func (p *Proxy) FindWatches(client account.Name, keys keyspace.Range, limit int) (found []WatchInfo) {
	p.hub.Find(keys, func(c hub.Client, key, end []byte, rev int64) bool {
		if len(found) == limit {
			return false
		}
		if name := nameOf(c); client == "" || name == client {
			found = append(found, WatchInfo{name, bytes.Clone(key), bytes.Clone(end), rev})
		}
		return true
	})
	return found
}

func nameOf(c hub.Client) account.Name {
	if call, ok := c.(*watchCall); ok {
		return account.Of(call.call).Name()
	}
	return ownClient
}
