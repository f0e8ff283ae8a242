package hub

import (
	"slices"
	"sort"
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
	mu sync.Mutex
	// revisions are all that have changes, from the revision first onwards. It is empty after clear.
	revisions [][]mirror.Change
	first     int64
	bytes     int
}

func (r *ring) add(changes []mirror.Change) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.revisions) == 0 {
		r.first = changes[0].Rev
	}
	r.revisions, r.bytes = append(r.revisions, changes), r.bytes+wire.SizeOf(changes)
	for len(r.revisions) > 1 && (r.bytes > ringBytes || len(r.revisions) > ringRevisions) {
		r.first, r.bytes = r.revisions[0][0].Rev+1, r.bytes-wire.SizeOf(r.revisions[0])
		r.revisions[0], r.revisions = nil, r.revisions[1:]
	}
}

// read returns the revisions from up to to that have changes, unless it has let go of some.
func (r *ring) read(from, to int64) (_ [][]mirror.Change, held bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.revisions) == 0 || from < r.first {
		return nil, false
	}
	return slices.Clone(r.revisions[r.find(from):r.find(to)]), true
}

func (r *ring) find(rev int64) int {
	return sort.Search(len(r.revisions), func(i int) bool { return r.revisions[i][0].Rev >= rev })
}

func (r *ring) clear() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.revisions, r.bytes = nil, 0
}
