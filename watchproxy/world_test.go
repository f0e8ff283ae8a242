package watchproxy

import (
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// A world is a hub whose mirror, catch-up loop and clients move only when told.
type world struct {
	t   *testing.T
	hub *hub
	// etcd stands for the cluster. It is never compacted, so that it can say what
	// any watch should have had.
	etcd mvcc.WatchableKV
	feed mvcc.WatchStream
	// history holds the events of each revision from 2 onwards.
	history [][]*mvccpb.Event
	store   *mirror.Store
	floor   atomic.Int64
	used    atomic.Int64
	page    mirror.Page
}

func newWorld(t *testing.T) *world {
	config := backend.DefaultBackendConfig(zap.NewNop())
	config.Path, config.UnsafeNoFsync, config.MmapSize = filepath.Join(t.TempDir(), "db"), true, 1<<27
	db := backend.New(config)
	w := &world{t: t, etcd: mvcc.New(zap.NewNop(), db, &lease.FakeLessor{}, mvcc.StoreConfig{})}
	w.feed = w.etcd.NewWatchStream()
	t.Cleanup(func() {
		w.feed.Close()
		require.NoError(t, w.etcd.Close())
		require.NoError(t, db.Close())
	})
	_, err := w.feed.Watch(t.Context(), 0, []byte{0}, []byte{}, 0)
	require.NoError(t, err)
	w.hub = newHub(w.floor.Load)
	w.seed(0)
	return w
}

// seed gives the hub a new store that has all of the history.
func (w *world) seed(compacted int64) {
	store, err := mirror.NewStore(w.t.TempDir())
	require.NoError(w.t, err)
	w.t.Cleanup(func() { _ = store.Close() }) // A test may have closed it.
	for _, events := range w.history {
		_, err := store.Apply(events)
		require.NoError(w.t, err)
	}
	if compacted > 0 {
		require.NoError(w.t, store.Compact(compacted))
	}
	w.store = store
	w.hub.Adopt(store)
}

// commit changes the cluster, and leaves the mirror behind.
func (w *world) commit(f func(mvcc.TxnWrite)) {
	txn := w.etcd.Write(traceutil.TODO())
	f(txn)
	changed := len(txn.Changes()) > 0
	txn.End()
	if changed {
		w.history = append(w.history, (<-w.feed.Chan()).Events)
	}
}

// follow gives the mirror the next revision, if there is one.
func (w *world) follow() bool {
	at := int(w.store.Rev()) - 1
	if at == len(w.history) {
		return false
	}
	changes, err := w.store.Apply(w.history[at])
	require.NoError(w.t, err)
	w.hub.Apply(changes)
	return true
}

func (w *world) put(key string, size int) int64 {
	w.commit(func(txn mvcc.TxnWrite) { txn.Put([]byte(key), make([]byte, size), lease.NoLease) })
	require.True(w.t, w.follow())
	return w.store.Rev()
}

func (w *world) compact(rev int64) {
	w.hub.Compact(rev)
	require.NoError(w.t, w.store.Compact(rev))
}

// catchUp does all that can be done until a client reads.
func (w *world) catchUp() {
	for w.hub.admit(); w.hub.step(&w.page); {
		w.hub.admit()
	}
}

// A puppet is a client that reads only when told.
type puppet struct {
	*stream
	t *testing.T
	// woken follows the contract of wake: without it the client takes nothing.
	woken   atomic.Bool
	writing *[]entry
	aborted error
}

func (w *world) connect() *puppet {
	p := &puppet{t: w.t}
	p.stream = &stream{
		joins:    true,
		limits:   Limits{Used: &w.used},
		progress: progress{interval: time.Hour},
		wake:     func() { p.woken.Store(true) },
		abort:    func(err error) { p.aborted = err },
	}
	require.NoError(w.t, w.hub.open(p.stream))
	return p
}

// do runs a request as the service would, but for its back-pressure.
func (p *puppet) do(f func()) {
	p.hub.mu.Lock()
	defer p.hub.mu.Unlock()
	f()
	p.kick()
}

func (p *puppet) watch(c create) { p.do(func() { p.create(&c) }) }

// read takes one batch, which counts against the buffer until the next read.
func (p *puppet) read() []*pb.WatchResponse {
	if !p.woken.Swap(false) {
		return nil
	}
	if p.writing = p.take(p.writing); p.writing == nil {
		return nil
	}
	p.woken.Store(true)
	return received(p.t, *p.writing)
}

func (p *puppet) drain() (responses []*pb.WatchResponse) {
	for p.woken.Load() {
		responses = append(responses, p.read()...)
	}
	return responses
}

// requireEmpty checks that closed streams have left nothing behind.
func (w *world) requireEmpty() {
	h := w.hub
	require.Zero(w.t, w.used.Load(), "charged against max_watches")
	require.Zero(w.t, h.watches)
	require.Zero(w.t, h.behind)
	require.Empty(w.t, h.streams)
	require.Empty(w.t, h.awaiting)
	require.Len(w.t, h.spare, len(h.groups)-1)
}
