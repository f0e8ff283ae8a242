package hub

import (
	"runtime"
	"sync"
	"weak"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// sharedFrom is the size from which a revision of several changes is worth sharing.
const sharedFrom = 16 << 10

// largeRevisions finds a large revision for as long as any response refers to it. Without it
// each trip of each shard would leave a copy of its own with the streams that do not read.
type largeRevisions struct {
	mu    sync.Mutex
	inUse map[int64]weak.Pointer[wire.Revision]
}

// of returns a Revision of these changes.
func (l *largeRevisions) of(changes []mirror.Change) *wire.Revision {
	if len(changes) == 1 {
		return wire.NewRevision(changes)
	}
	rev := changes[0].Rev
	l.mu.Lock()
	defer l.mu.Unlock()
	if revision := l.inUse[rev].Value(); revision != nil {
		return revision
	}
	revision := wire.NewRevision(changes)
	if revision.Size() >= sharedFrom {
		if l.inUse == nil {
			l.inUse = map[int64]weak.Pointer[wire.Revision]{}
		}
		l.inUse[rev] = weak.Make(revision)
		runtime.AddCleanup(revision, l.forget, rev)
	}
	return revision
}

func (l *largeRevisions) forget(rev int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.inUse[rev].Value() == nil {
		delete(l.inUse, rev)
	}
}

func (l *largeRevisions) clear() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inUse = nil
}
