package hub

import (
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	ringRevisions = 4096
	ringBytes     = 4 << 20
)

// A ring holds the latest revisions, and always the very last. A watch that is nearly
// current reads them there without letting go of its shard's lock, and so becomes live
// however fast they come.
type ring struct {
	mu        sync.Mutex
	revisions [ringRevisions][]mirror.Change
	// It holds the revisions from first up to next.
	first, next int64
	bytes       int
}

func (r *ring) add(changes []mirror.Change) {
	rev, size := changes[0].Rev, wire.SizeOf(changes)
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.first == r.next {
		r.first, r.next = rev, rev
	}
	for r.bytes += size; r.first < r.next && (r.bytes > ringBytes || rev-r.first == ringRevisions); r.first++ {
		r.bytes -= wire.SizeOf(r.revisions[r.first%ringRevisions])
		r.revisions[r.first%ringRevisions] = nil
	}
	r.revisions[rev%ringRevisions], r.next = changes, rev+1
}

// read appends the revisions from up to to, or none if it has let go of the first.
func (r *ring) read(revisions [][]mirror.Change, from, to int64) [][]mirror.Change {
	r.mu.Lock()
	defer r.mu.Unlock()
	for rev := from; rev >= r.first && rev < min(to, r.next); rev++ {
		revisions = append(revisions, r.revisions[rev%ringRevisions])
	}
	return revisions
}

func (r *ring) clear() {
	r.mu.Lock()
	defer r.mu.Unlock()
	clear(r.revisions[:])
	r.first, r.next, r.bytes = 0, 0, 0
}
