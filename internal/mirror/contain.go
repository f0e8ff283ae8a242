package mirror

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"
	"time"

	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// lockTimeout bounds the wait for a store whose failure may have left a lock held.
const lockTimeout = 2 * time.Second

// closeTimeout bounds the wait for a store that is to be kept.
const closeTimeout = 10 * time.Second

// poison fails the store, and returns the first reason that it was given.
func (s *Store) poison(cause error) error {
	s.fail(fmt.Errorf("%w: %w", ErrStore, cause))
	return context.Cause(s.failed)
}

// A poisonHook stands in for the exit or panic with which mvcc meets a bad disk.
type poisonHook struct{ store *Store }

func (h poisonHook) OnWrite(entry *zapcore.CheckedEntry, fields []zapcore.Field) {
	cause := errors.New(entry.Message)
	for _, f := range fields {
		if err, ok := f.Interface.(error); ok {
			cause = fmt.Errorf("%s: %w", entry.Message, err)
		}
	}
	// These are mvcc's words for a row that is not as it was written.
	if strings.HasPrefix(entry.Message, "failed to unmarshal") || strings.HasPrefix(entry.Message, "range failed to find") {
		cause = errors.Join(errUnreadable, cause)
	}
	h.store.faulted.Store(true)
	if entry.Level == zapcore.PanicLevel {
		h.store.wrecked.Store(true)
	}
	_ = h.store.poison(cause)
}

func (s *Store) logger() *zap.Logger {
	return zap.New(zapcore.NewNopCore(), zap.WithFatalHook(poisonHook{s}), zap.WithPanicHook(poisonHook{s}))
}

// A faultableBackend keeps a fault in mvcc's compaction goroutine from ending
// the process. That goroutine recovers panics, and starts by asking for BatchTx.
type faultableBackend struct{ backend.Backend }

func (b faultableBackend) BatchTx() backend.BatchTx {
	debug.SetPanicOnFault(true)
	return b.Backend.BatchTx()
}

// contain turns a panic, or a fault in the mapped file, into the store's
// failure.
func (s *Store) contain(f func()) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			s.wrecked.Store(true)
			_ = s.poison(fmt.Errorf("%v", p))
		}
	}()
	f()
}

// guarded is the only way into mvcc. It discards a result that was read while
// the store failed. A panic leaves mvcc's locks held, so f has a goroutine that
// can be left behind, and must share nothing with its caller but its result.
func guarded[T any](s *Store, f func() (T, error)) (none T, _ error) {
	if s.failed.Err() != nil || !s.users.TryRLock() {
		return none, context.Cause(s.failed)
	}
	var result T
	var err error
	done := make(chan struct{})
	contain.Warm(func() {
		defer close(done)
		defer s.users.RUnlock()
		s.contain(func() { result, err = f() })
	})
	select {
	case <-done:
		if s.failed.Err() == nil {
			return result, err
		}
	case <-s.failed.Done():
	}
	return none, context.Cause(s.failed)
}

// guard is guarded for a call with no result.
func (s *Store) guard(f func() error) error {
	_, err := guarded(s, func() (struct{}, error) { return struct{}{}, f() })
	return err
}
