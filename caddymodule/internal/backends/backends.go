// Package backends keeps the addresses that are registered under a prefix, so
// that a request can be routed without I/O.
package backends

import (
	"context"
	"errors"
	"hash/maphash"
	"strings"
	"sync"
	"time"

	"github.com/google/btree"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	// readyWait is how long a request waits for the first snapshot.
	readyWait    = 3 * time.Second
	maxLoggedKey = 256
)

var errNotReady = errors.New("the mirror of etcd is not ready, so no backend is known yet")

// A Set is the backends under one prefix, as last known.
type Set struct {
	log  *zap.Logger
	seed maphash.Seed
	// ready is closed by the first snapshot.
	ready     chan struct{}
	readyOnce sync.Once

	// Only Follow writes tree, and it does so under mu.
	mu   sync.RWMutex
	tree *btree.BTreeG[backend]
}

type backend struct {
	key string
	// addresses is empty for a bad value, whose digest keeps it from being logged
	// again while it stays the same.
	addresses []string
	digest    uint64
}

func newTree() *btree.BTreeG[backend] {
	return btree.NewG(16, func(a, b backend) bool { return a.key < b.key })
}

// NewSet returns a Set that is not ready until Follow has a snapshot.
func NewSet(log *zap.Logger) *Set {
	return &Set{log: log, seed: maphash.MakeSeed(), ready: make(chan struct{}), tree: newTree()}
}

// Follow keeps the set current until ctx ends.
func (s *Set) Follow(ctx context.Context, watches *watchproxy.Proxy, prefix string) {
	key, end := keyspace.Prefix(prefix)
	err := watches.FollowEach(ctx, watchproxy.Selection{Key: key, End: end}, func(u watchproxy.Update) error {
		s.apply(u)
		return nil
	})
	if ctx.Err() == nil {
		s.log.Error("the backends are no longer followed", zap.String("prefix", prefix), zap.Error(err))
	}
}

// apply changes a copy of the tree, so that requests never wait for parsing, and
// see a revision whole or not at all.
func (s *Set) apply(u watchproxy.Update) {
	next := newTree()
	if !u.Snapshot {
		s.mu.Lock()
		next = s.tree.Clone()
		s.mu.Unlock()
	}
	for _, item := range u.Items {
		b := backend{key: string(item.Key), digest: maphash.Bytes(s.seed, item.Value)}
		if item.Deleted {
			next.Delete(b)
			continue
		}
		var err error
		if b.addresses, err = parseAddresses(item.Value); err != nil {
			if before, _ := s.tree.Get(b); before.digest != b.digest {
				s.log.Warn("skipping a backend with a bad value", zap.String("key", b.key[:min(len(b.key), maxLoggedKey)]), zap.Error(err))
			}
		}
		next.ReplaceOrInsert(b)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tree = next
	s.readyOnce.Do(func() { close(s.ready) })
}

// Each calls f with the address of each backend under prefix, in key order.
func (s *Set) Each(ctx context.Context, prefix string, f func(address string)) error {
	select {
	case <-s.ready:
	default:
		select {
		case <-s.ready:
		case <-time.After(readyWait):
			return errNotReady
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	s.tree.AscendGreaterOrEqual(backend{key: prefix}, func(b backend) bool {
		if !strings.HasPrefix(b.key, prefix) {
			return false
		}
		for _, address := range b.addresses {
			f(address)
		}
		return true
	})
	return nil
}
