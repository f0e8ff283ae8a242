// Package group lets proxies list each other, so that a client of one learns of the rest.
//
// Each proxy keeps a key under a lease while it is ready, and follows the group's keys in its
// mirror. The key is Prefix, the group's name, a slash and a random ID. Its value is an entry.
package group

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// Prefix is where all groups are kept.
const Prefix = "/_etcd/proxies/"

const (
	formatVersion = 1
	// ttl is how long a dead proxy stays listed.
	ttl           = 10 * time.Second
	renewInterval = ttl / 4
	// lookInterval is how soon a proxy joins once it is ready, and leaves once it is exiting.
	lookInterval = 100 * time.Millisecond
	leaveWait    = time.Second

	// maxOthers bounds the URLs of other proxies in a member list.
	maxOthers    = 256
	maxEntrySize = 16 << 10
)

// An entry of another version is skipped.
type entry struct {
	Version    int      `json:"version"`
	ClientURLs []string `json:"client_urls"`
}

// A Group is one handler's place in a group.
type Group struct {
	cluster *cluster.Cluster
	log     *zap.Logger
	prefix  string
	key     string
	own     []upstream.Endpoint

	// lease belongs to Run, and is 0 before the first.
	lease int64

	mu sync.Mutex
	// listed holds the URLs under each key.
	listed map[string][]string
}

// New returns the place of a handler that advertises own, which is not empty.
func New(c *cluster.Cluster, name string, own []upstream.Endpoint, log *zap.Logger) *Group {
	prefix := Prefix + url.PathEscape(name) + "/"
	return &Group{cluster: c, log: log, prefix: prefix, key: prefix + rand.Text(), own: own, listed: map[string][]string{}}
}

// URLs returns the handler's own, and then those of the others.
func (g *Group) URLs() []string {
	own := upstream.URLs(g.own)
	var others []string
	g.mu.Lock()
	for _, urls := range g.listed {
		others = append(others, urls...)
	}
	g.mu.Unlock()
	slices.Sort(others)
	others = slices.DeleteFunc(slices.Compact(others), func(url string) bool { return slices.Contains(own, url) })
	return append(own, others[:min(len(others), maxOthers)]...)
}

// Run keeps the handler in the group until ctx ends, or exiting says so.
func (g *Group) Run(ctx context.Context, exiting func() bool) {
	contain.Together(ctx, g.follow, func(ctx context.Context) { g.keepListed(ctx, exiting) })
}

func (g *Group) follow(ctx context.Context) {
	key, end := keyspace.Prefix(g.prefix)
	_ = g.cluster.Watches.FollowEach(ctx, watchproxy.Selection{Key: key, End: end}, g.apply) // It fails only with the cluster.
}

func (g *Group) keepListed(ctx context.Context, exiting func() bool) {
	defer g.leave()

	var due time.Time
	for logged := ""; wake.Sleep(ctx, lookInterval) && !exiting(); {
		if time.Now().Before(due) || g.cluster.Fault() != nil {
			continue
		}
		due = time.Now().Add(renewInterval)
		if err := g.stayListed(ctx); err == nil {
			logged = ""
		} else if ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			g.log.Warn("the other proxies of the group cannot list this one", zap.Error(err))
		}
	}
}

func (g *Group) apply(u watchproxy.Update) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if u.Snapshot {
		clear(g.listed)
	}
	for _, item := range u.Items {
		if item.Deleted {
			delete(g.listed, string(item.Key))
		} else {
			g.listed[string(item.Key)] = g.usableURLs(item.Value)
		}
	}
	return nil
}

// usableURLs returns the URLs in a value that this handler's clients can follow. Those that use
// TLS are never sent to a plaintext address, and the others would have no certificate to trust.
func (g *Group) usableURLs(value []byte) (urls []string) {
	var e entry
	if len(value) > maxEntrySize || json.Unmarshal(value, &e) != nil || e.Version != formatVersion {
		return nil
	}
	for _, url := range e.ClientURLs {
		other, err := upstream.ParseEndpoint(url, false)
		if err == nil && slices.ContainsFunc(g.own, func(own upstream.Endpoint) bool { return own.TLS == other.TLS }) {
			urls = append(urls, other.String())
		}
	}
	return urls
}

// stayListed renews the lease, and writes the key if the mirror does not have it.
func (g *Group) stayListed(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, renewInterval)
	defer cancel()
	up := g.cluster.Upstream
	if g.lease != 0 {
		if alive, err := up.Renew(ctx, g.lease); err != nil {
			return err
		} else if !alive {
			g.lease = 0
		}
	}
	g.mu.Lock()
	_, listed := g.listed[g.key]
	g.mu.Unlock()
	if g.lease != 0 && listed {
		return nil
	}

	if g.lease == 0 {
		grant, err := pb.NewLeaseClient(up.Own()).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(ttl.Seconds())})
		if err != nil {
			return err
		}
		g.lease = grant.ID
	}
	value, _ := json.Marshal(entry{formatVersion, upstream.URLs(g.own)}) // Strings cannot fail.
	_, err := pb.NewKVClient(up.Own()).Put(ctx, &pb.PutRequest{Key: []byte(g.key), Value: value, Lease: g.lease})
	if upstream.Denied(err) {
		return fmt.Errorf("the proxy's user needs a role with readwrite on --prefix %s", Prefix)
	}
	return err
}

// leave need not succeed, as the lease runs out.
func (g *Group) leave() {
	if g.lease != 0 {
		ctx, cancel := context.WithTimeout(context.Background(), leaveWait)
		defer cancel()
		_, _ = pb.NewLeaseClient(g.cluster.Upstream.Own()).LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: g.lease})
	}
}
