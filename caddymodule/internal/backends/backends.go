// Package backends keeps the addresses that are registered under a prefix, so
// that a request can be routed without I/O.
package backends

import (
	"context"
	"errors"
	"hash/maphash"
	"strings"
	"sync/atomic"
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
	// tree belongs to Follow. Requests read published, its copy as of the last update, so they never
	// wait for parsing, and see a revision whole or not at all.
	tree      *btree.BTreeG[backend]
	published atomic.Pointer[btree.BTreeG[backend]]
	// ready is closed once there is such a copy.
	ready chan struct{}
}

type backend struct {
	key string
	// addresses is empty for a bad value, whose digest keeps it from being logged
	// again while it stays the same.
	addresses []address
	digest    uint64
	// loggedTLS is set once the log has said that this value was skipped for want of TLS.
	loggedTLS *atomic.Bool
}

func (b backend) logKey() zap.Field { return zap.String("key", b.key[:min(len(b.key), maxLoggedKey)]) }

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

func (s *Set) apply(u watchproxy.Update) {
	last := s.tree
	if u.Snapshot {
		s.tree = newTree()
	}
	for _, item := range u.Items {
		b := backend{key: string(item.Key), digest: maphash.Bytes(s.seed, item.Value)}
		if item.Deleted {
			s.tree.Delete(b)
		} else if before, found := last.Get(b); found && before.digest == b.digest {
			s.tree.ReplaceOrInsert(before)
		} else {
			s.tree.ReplaceOrInsert(s.parse(b, item.Value))
		}
	}
	if s.published.Swap(s.tree.Clone()) == nil {
		close(s.ready)
	}
}

// parse completes a backend whose value is new.
func (s *Set) parse(b backend, value []byte) backend {
	addresses, err := parseAddresses(value)
	if err != nil {
		s.log.Warn("skipping a backend with a bad value", b.logKey(), zap.Error(err))
	}
	b.addresses, b.loggedTLS = addresses, new(atomic.Bool)
	return b
}

// Each calls f with the host:port of each backend under prefix, in key order. It leaves out a backend
// that asks for TLS, unless encrypts says that requests to its address have that.
func (s *Set) Each(ctx context.Context, prefix string, encrypts func(hostPort string) bool, f func(hostPort string)) error {
	if s.published.Load() == nil {
		select {
		case <-s.ready:
		case <-time.After(readyWait):
			return errNotReady
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	s.published.Load().AscendGreaterOrEqual(backend{key: prefix}, func(b backend) bool {
		if !strings.HasPrefix(b.key, prefix) {
			return false
		}
		for _, a := range b.addresses {
			if !a.needsTLS || encrypts(a.hostPort) {
				f(a.hostPort)
			} else if !b.loggedTLS.Swap(true) {
				s.log.Warn(`skipping a backend that asks for TLS, which reverse_proxy does not use for its port; `+
					`set "tls" in the "transport http" block, or register it as http://`, b.logKey())
			}
		}
		return true
	})
	return nil
}
