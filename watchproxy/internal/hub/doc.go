// Package hub turns the mirror's revisions into responses queued on streams. It does no
// network I/O, so no client can make it wait, and it reads the store only without a lock.
//
// The hub is a few shards, each with a lock, an index and a share of the connections.
// Whatever takes long is done in steps, between which the lock is let go.
//
// A watch is in one of the index's lanes, or retired:
//   - Live: it has been queued every event of its own up to the shard's revision.
//   - Short or Long: it is on that ride through history, and has had all before the
//     ride's position; see ride.go.
//   - Aside: it lacks its events from its Next onwards, and nothing visits it. It waits
//     for a ride, for a lookup of its key, or for its client to read.
//   - A retired watch has been cancelled by the proxy. As on etcd, its ID stays in use
//     until the client cancels it too.
package hub
