package watchproxy

import (
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
)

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
	return ownClient
}
