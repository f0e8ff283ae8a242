// Package hubtest is a cluster and a mirror that move only when a test tells them to.
package hubtest

import (
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// A World feeds a sink, which is to be set before the first Seed.
type World struct {
	T    testing.TB
	Sink mirror.Sink
	// Etcd stands for the cluster. It is never compacted, so that it can say what
	// any watch should have had.
	Etcd mvcc.WatchableKV
	feed mvcc.WatchStream
	// Prefix is that of the keys that the next Seed mirrors.
	Prefix string
	// History holds the events of each revision from 2 onwards.
	History [][]*mvccpb.Event
	Store   *mirror.Store
	// Floor is the highest revision that a client has been told of.
	Floor atomic.Int64
}

// New returns a World with an empty cluster.
func New(t testing.TB) *World {
	config := backend.DefaultBackendConfig(zap.NewNop())
	config.Path, config.UnsafeNoFsync, config.MmapSize = filepath.Join(t.TempDir(), "db"), true, 1<<27
	db := backend.New(config)
	w := &World{T: t, Etcd: mvcc.New(zap.NewNop(), db, &lease.FakeLessor{}, mvcc.StoreConfig{})}
	w.feed = w.Etcd.NewWatchStream()
	t.Cleanup(func() {
		w.feed.Close()
		require.NoError(t, w.Etcd.Close())
		require.NoError(t, db.Close())
	})
	_, err := w.feed.Watch(t.Context(), 0, []byte{0}, []byte{}, 0)
	require.NoError(t, err)
	return w
}

// Seed gives the sink a new store that has all of the history.
func (w *World) Seed(compacted int64) {
	store, err := mirror.NewStore(w.T.TempDir(), w.Prefix)
	require.NoError(w.T, err)
	w.T.Cleanup(func() { _ = store.Close() }) // A test may have closed it.
	w.Store = store
	for w.Write() != nil {
		continue
	}
	require.NoError(w.T, store.Advance(w.Etcd.Rev()))
	if compacted > 0 {
		require.NoError(w.T, store.Compact(compacted))
	}
	w.Sink.Adopt(store)
}

// Commit changes the cluster, and leaves the mirror behind.
func (w *World) Commit(f func(mvcc.TxnWrite)) {
	txn := w.Etcd.Write(traceutil.TODO())
	f(txn)
	changed := len(txn.Changes()) > 0
	txn.End()
	if changed {
		w.History = append(w.History, (<-w.feed.Chan()).Events)
	}
}

// Write gives the store the next revision that has changes under its prefix, and returns those, if there is one.
func (w *World) Write() []mirror.Change {
	for _, events := range w.History[w.Store.Rev()-1:] {
		events = slices.DeleteFunc(slices.Clone(events), func(ev *mvccpb.Event) bool { return !w.Store.Covers(ev.Kv.Key, nil) })
		if len(events) > 0 {
			changes, err := w.Store.Apply(events)
			require.NoError(w.T, err)
			return changes
		}
	}
	return nil
}

// Follow gives the mirror the next revision with changes or, if there is none, the cluster's
// progress. It reports whether the mirror has moved.
func (w *World) Follow() bool {
	if changes := w.Write(); changes != nil {
		w.Sink.Apply(changes)
		return true
	}
	behind := w.Store.Rev() < w.Etcd.Rev()
	if behind {
		require.NoError(w.T, w.Store.Advance(w.Etcd.Rev()))
		w.Sink.Advance(w.Store.Rev())
	}
	return behind
}

// Put commits a value of some size, and has the mirror follow.
func (w *World) Put(key string, size int) int64 {
	w.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte(key), make([]byte, size), lease.NoLease) })
	require.True(w.T, w.Follow())
	return w.Store.Rev()
}

// Compact compacts the mirror.
func (w *World) Compact(rev int64) {
	w.Sink.Compact(rev)
	require.NoError(w.T, w.Store.Compact(rev))
}
