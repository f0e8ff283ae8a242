package watchproxy

import (
	"context"
	"errors"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
)

// OwnClient stands for the client of the proxy's own watches, such as a Follower's.
const OwnClient account.Name = "proxy"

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
	wanted := func(c hub.Client) bool { return client == "" || nameOf(c) == client }
	for _, w := range p.hub.Find(wanted, keys, limit) {
		found = append(found, WatchInfo{nameOf(w.Client), w.Key, w.End, w.Revision})
	}
	return found
}

func nameOf(c hub.Client) account.Name {
	if call, ok := c.(*watchCall); ok {
		return account.Of(call.call).Name()
	}
	return OwnClient
}

// latestPatience is how long Latest waits for a mirror that lags.
const latestPatience = 2 * time.Second

// Store returns the mirror's store as it is, or fails with ErrNoAnswer while there is none.
func (p *Proxy) Store() (*mirror.Store, error) {
	if store := p.hub.Store(); store != nil {
		return store, nil
	}
	return nil, errors.Join(ErrNoAnswer, p.Fault())
}

// Latest is Store after a short wait for every write that a client here has been told of. Unlike
// View, it asks etcd nothing.
func (p *Proxy) Latest(ctx context.Context) (*mirror.Store, error) {
	ctx, cancel := wake.Briefly(ctx, latestPatience)
	defer cancel()
	p.mirror.Await(ctx, p.Floor())
	return p.Store()
}

// Floor is the highest revision that a client here has been told of.
func (p *Proxy) Floor() int64 { return p.mirror.Floor() }
