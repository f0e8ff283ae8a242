package mirror

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/descriptors"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

const (
	// mmapSize is address space, not memory. A larger file is mapped again,
	// which waits for readers.
	mmapSize = 1 << 30
	// Uncommitted rows are in memory twice, and every reader copies their list.
	commitInterval = 100 * time.Millisecond
	commitBytes    = 4 << 20
	// A commit costs as much as many small writes, so less than fewBytes waits longer.
	fewBytes         = 16 << 10
	fewBytesInterval = time.Second
)

var (
	// ErrStore marks a failure of the store or its disk. Nothing read from a
	// store after that can be trusted, so every method then returns it.
	ErrStore = errors.New("the mirror's store failed")
	// errDiverged marks an upstream whose history is not the mirror's.
	errDiverged = errors.New("etcd's history is not the one mirrored")
	errClosed   = errors.New("it is closed")
	// errUnreadable marks a failure that a row itself has caused.
	errUnreadable = errors.New("a row is missing or malformed")
)

// A Store is etcd's mvcc store at etcd's own revisions. One goroutine may write
// while any number read.
type Store struct {
	scratch *scratch
	backend backend.Backend
	kv      mvcc.KV
	// prefix is that of all its keys. gaps is nil if that is empty.
	prefix string
	gaps   *gaps

	// failed ends, with ErrStore as its cause, when the store fails or closes.
	failed context.Context
	fail   context.CancelCauseFunc
	// wrecked is set by a panic, after which the backend cannot even be closed.
	wrecked atomic.Bool
	// faulted is set by any fault, even one after the store was told to close.
	faulted atomic.Bool
	// users is held for reading by each call into mvcc, and for writing by Close.
	users sync.RWMutex

	rev, compacted, horizon atomic.Int64
	continues               bool
	catalogs                catalogs

	uncommitted int
	committedAt time.Time
}

// NewStore returns an empty store for the keys under a prefix, in a new directory under dir.
func NewStore(dir, prefix string) (*Store, error) {
	return buildStore(dir, prefix, (*Store).openBackend)
}

// buildStore gives fill a store with no file, and opens mvcc on the backend that fill leaves open.
// If either fails, nothing is left on disk.
func buildStore(dir, prefix string, fill func(*Store) error) (*Store, error) {
	scratch, err := newScratch(dir)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrStore, err)
	}
	s := newStore(scratch, prefix)
	if err = fill(s); err == nil {
		err = s.openKV()
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func newStore(scratch *scratch, prefix string) *Store {
	s := &Store{scratch: scratch, prefix: prefix}
	s.failed, s.fail = context.WithCancelCause(context.Background())
	return s
}

func (s *Store) openBackend() error {
	return s.guard(func() (err error) {
		cfg := backend.DefaultBackendConfig(s.logger())
		cfg.Path = s.scratch.file()
		cfg.MmapSize = mmapSize
		cfg.UnsafeNoFsync = true
		cfg.BackendFreelistType = bolt.FreelistMapType
		// The backend's own goroutine cannot be guarded, so writers commit.
		cfg.BatchInterval = math.MaxInt64
		s.backend, err = descriptors.Open(func() (backend.Backend, error) { return backend.New(cfg), nil })
		return err
	})
}

func (s *Store) openKV() error {
	return s.guard(func() (err error) {
		// Rows keep their lease IDs, but only etcd expires leases.
		s.kv = mvcc.NewStore(s.logger(), faultableBackend{s.backend}, &lease.FakeLessor{}, mvcc.StoreConfig{})
		s.rev.Store(s.kv.Rev())
		s.compacted.Store(max(0, s.kv.FirstRev()))
		s.horizon.Store(s.Compacted())
		if s.prefix != "" {
			s.gaps, err = openGaps(s.kv, s.backend)
		}
		return err
	})
}

// write runs f in a transaction of the backend, and commits.
func (s *Store) write(f func(tx backend.BatchTx) error) error {
	return s.guard(func() error {
		tx := s.backend.BatchTx()
		defer tx.Commit()
		tx.LockOutsideApply()
		defer tx.Unlock()
		return f(tx)
	})
}

// createBuckets prepares an empty backend for rows, as of a compaction that was begun and
// one that was finished.
func (s *Store) createBuckets(scheduled, finished int64) error {
	return s.write(func(tx backend.BatchTx) error {
		tx.UnsafeCreateBucket(schema.Key)
		schema.UnsafeCreateMetaBucket(tx)
		if scheduled > 0 {
			mvcc.UnsafeSetScheduledCompact(tx, scheduled)
		}
		if finished > 0 {
			mvcc.UnsafeSetFinishedCompact(tx, finished)
		}
		return nil
	})
}

// usage returns the size of the file, and how much of that is not free.
func (s *Store) usage() (size, inUse int64, err error) {
	if s.backend.Size() > spareDisk {
		// bbolt counts a page as free only some commits after the one that emptied it.
		err = s.write(func(tx backend.BatchTx) error { tx.UnsafeCreateBucket(schema.Meta); return nil })
	}
	return s.backend.Size(), s.backend.SizeInUse(), err
}

// Rev is the last revision applied.
func (s *Store) Rev() int64 { return s.rev.Load() }

// Compacted is the first revision that can still be read, or 0.
func (s *Store) Compacted() int64 { return s.compacted.Load() }

// Horizon is etcd's last compaction, as far as the store has come. What the store has from before
// that is for watches only.
func (s *Store) Horizon() int64 { return s.horizon.Load() }

// outlastsEtcd reports whether it has history that etcd has compacted.
func (s *Store) outlastsEtcd() bool { return s.Compacted() < s.Horizon() }

// Prefix is that of all the keys that it can have.
func (s *Store) Prefix() string { return s.prefix }

// Covers reports whether every key of a range, as on the wire, is under Prefix.
func (s *Store) Covers(key, end []byte) bool { return keyspace.Namespace(s.prefix).Covers(key, end) }

// Continues reports whether the keys that the store has from before its compaction are known
// to be as the sink was served them. A cluster that was restored can look merely compacted.
func (s *Store) Continues() bool { return s.continues }

// Apply writes the events of the next revision, and checks that mvcc numbers
// them as etcd did.
func (s *Store) Apply(events []*mvccpb.Event) ([]Change, error) {
	rev := events[0].Kv.ModRevision
	if want := s.Rev() + 1; rev < want || rev > want && s.gaps == nil {
		return nil, errOutOfOrder(rev, want)
	}
	err := s.guard(func() error {
		if s.gaps != nil {
			s.gaps.skipTo(rev - 1)
			s.gaps.note(rev)
		}
		txn := s.kv.Write(traceutil.TODO())
		defer txn.End()
		for i, ev := range events {
			if ev.Type == mvccpb.Event_DELETE {
				txn.DeleteRange(ev.Kv.Key, nil)
			} else {
				txn.Put(ev.Kv.Key, ev.Kv.Value, lease.LeaseID(ev.Kv.Lease))
			}
			got := txn.Changes()
			if len(got) != i+1 || got[i].CreateRevision != ev.Kv.CreateRevision || got[i].Version != ev.Kv.Version {
				// Part of the revision is written, and must not be read.
				return s.poison(fmt.Errorf("%w: event %d of revision %d does not follow from the key's past", errDiverged, i, rev))
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	for _, ev := range events {
		s.uncommitted += len(ev.Kv.Key) + len(ev.Kv.Value)
	}
	s.catalogs.apply(events)
	s.rev.Store(rev)
	return changesOf(events)
}

func errOutOfOrder(rev, due int64) error {
	return fmt.Errorf("%w: revision %d came where %d was due; a proxy with a namespace leaves such gaps, and can be an upstream only with mirror_prefix", errDiverged, rev, due)
}

// commitIfDue moves recent writes from memory to the file.
func (s *Store) commitIfDue() error {
	interval := commitInterval
	if s.uncommitted < fewBytes {
		interval = fewBytesInterval
	}
	if s.uncommitted < commitBytes && time.Since(s.committedAt) < interval {
		return nil
	}
	s.uncommitted, s.committedAt = 0, time.Now()
	return s.guard(func() error { s.backend.ForceCommit(); return nil })
}

// Close waits for readers, and removes the store's files.
func (s *Store) Close() error {
	_ = s.closeWithin(lockTimeout)
	return s.scratch.remove()
}

// closeWithin waits for readers, and returns nil if the file then has all that was written.
func (s *Store) closeWithin(patience time.Duration) error {
	err := s.poison(errClosed)
	closed := make(chan struct{})
	contain.Go(func() {
		defer close(closed)
		s.contain(s.release)
	})
	select {
	case <-closed:
	case <-time.After(patience):
		s.faulted.Store(true)
	}
	switch {
	case s.wrecked.Load():
		// The file stays open for good, so only this frees its space.
		_ = os.Truncate(s.scratch.file(), 0)
		fallthrough
	case s.faulted.Load():
		return errors.Join(err, errors.New("it did not close cleanly"))
	case errors.Is(err, errClosed):
		return nil
	}
	return err
}

// release ignores errors: a commit that fails sets faulted.
func (s *Store) release() {
	s.users.Lock()
	defer s.users.Unlock()
	if s.kv != nil {
		_ = s.kv.Close()
	}
	if s.backend == nil || s.wrecked.Load() {
		return
	}
	// Closing commits on a goroutine where a fault would end the process. A
	// commit here meets that fault first.
	tx := s.backend.BatchTx()
	tx.LockOutsideApply()
	tx.UnsafeCreateBucket(schema.Meta)
	tx.Unlock()
	tx.Commit()
	_ = s.backend.Close()
}
