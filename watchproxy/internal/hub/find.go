package hub

import (
	"bytes"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

// A Found is a watch as Find saw it.
type Found struct {
	Client   Client
	Key, End []byte
	// Revision is the last up to which it has been queued its events.
	Revision int64
}

// Find returns up to limit of the watches that concern a range, of the clients that are wanted.
// wanted is called under a lock.
func (h *Hub) Find(wanted func(Client) bool, keys keyspace.Range, limit int) (found []Found) {
	for _, sh := range h.shards {
		sh.eachWatchWhile(func(ref index.Ref, w *index.Watch) bool {
			if len(found) == limit {
				return false
			}
			client := sh.streamOf(w).client
			if key, end := sh.index.Range(ref); keys.Meets(key, end) && wanted(client) {
				found = append(found, Found{client, bytes.Clone(key), bytes.Clone(end), sh.positionOf(w)})
			}
			return true
		})
	}
	return found
}

// positionOf is the last revision up to which a watch has been queued its events.
func (sh *shard) positionOf(w *index.Watch) int64 {
	switch w.Lane() {
	case index.Live:
		return sh.rev
	case index.Aside:
		return w.Next - 1
	default:
		return max(w.Next, sh.ride(w.Lane()).at) - 1
	}
}
