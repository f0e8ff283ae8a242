package mirror

import (
	"fmt"
	"reflect"
	"slices"
	"sync"
	"unsafe"

	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.etcd.io/etcd/server/v3/storage/schema"
)

// A store of one prefix has changes in only some of etcd's revisions. mvcc does not mind gaps: its
// rows and its index go by revision, and compaction leaves gaps too. But it numbers each write as
// one more than the last, and has no way to skip. So the store sets mvcc's counter itself, which
// makes a gap of any size one assignment.

// gaps is what only a store of one prefix has.
type gaps struct {
	// current is mvcc's revision, and currentMu its lock for that.
	current   *int64
	currentMu *sync.RWMutex

	// mu guards changed, the revisions that have rows, in order.
	mu      sync.Mutex
	changed []int64
}

// The names of mvcc's counter, and of its lock for that.
const counterField, counterLockField = "currentRev", "revMu"

// CheckCounter fails if mvcc does not keep its revision in the fields that a store of one prefix sets.
func CheckCounter() error {
	store := reflect.TypeOf(mvcc.NewStore).Out(0).Elem()
	for name, want := range map[string]reflect.Type{counterField: reflect.TypeFor[int64](), counterLockField: reflect.TypeFor[sync.RWMutex]()} {
		if field, _ := store.FieldByName(name); field.Type != want {
			return fmt.Errorf("its store has no field %s of type %s", name, want)
		}
	}
	return nil
}

// openGaps is for an mvcc store that nobody uses yet.
func openGaps(kv mvcc.KV, b backend.Backend) (*gaps, error) {
	if err := CheckCounter(); err != nil {
		return nil, fmt.Errorf("mirror_prefix does not work with the release of etcd that this binary is built with: %w", err)
	}
	address := func(name string) unsafe.Pointer {
		return reflect.ValueOf(kv).Elem().FieldByName(name).Addr().UnsafePointer()
	}
	g := &gaps{current: (*int64)(address(counterField)), currentMu: (*sync.RWMutex)(address(counterLockField))}
	tx := b.ConcurrentReadTx()
	tx.RLock()
	defer tx.RUnlock()
	return g, tx.UnsafeForEach(schema.Key, func(at, _ []byte) error {
		g.note(mvcc.BytesToRev(at).Main)
		return nil
	})
}

// skipTo is for the goroutine that writes.
func (g *gaps) skipTo(rev int64) {
	g.currentMu.Lock()
	defer g.currentMu.Unlock()
	*g.current = rev
}

func (g *gaps) note(rev int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if n := len(g.changed); n == 0 || g.changed[n-1] < rev {
		g.changed = append(g.changed, rev)
	}
}

// forgetBefore keeps the last revision, whatever that is.
func (g *gaps) forgetBefore(rev int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if i, _ := slices.BinarySearch(g.changed, rev); i > 0 {
		g.changed = slices.Clone(g.changed[min(i, len(g.changed)-1):])
	}
}

// Advance takes note that nothing in the prefix has changed after Rev, up to rev. A store of
// all keys has no such revisions.
func (s *Store) Advance(rev int64) error {
	if rev <= s.Rev() || s.gaps == nil {
		return nil
	}
	err := s.guard(func() error { s.gaps.skipTo(rev); return nil })
	if err == nil {
		s.rev.Store(rev)
	}
	return err
}

// Skip returns the first revision with changes that follows n of those, starting at from. If there
// is none yet, the result is beyond Rev.
func (s *Store) Skip(from, n int64) int64 {
	if s.gaps == nil {
		return from + n
	}
	next := max(from, s.Rev()) + 1
	s.gaps.mu.Lock()
	defer s.gaps.mu.Unlock()
	if i, _ := slices.BinarySearch(s.gaps.changed, from); int64(len(s.gaps.changed)-i) > n {
		return s.gaps.changed[i+int(n)]
	}
	return next
}

// lastChanged returns the last revision up to rev that has rows, or 0.
func (s *Store) lastChanged(rev int64) int64 {
	if s.gaps == nil {
		return rev
	}
	s.gaps.mu.Lock()
	defer s.gaps.mu.Unlock()
	if i, _ := slices.BinarySearch(s.gaps.changed, rev+1); i > 0 {
		return s.gaps.changed[i-1]
	}
	return 0
}
