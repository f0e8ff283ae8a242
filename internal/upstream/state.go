package upstream

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A stateLock guards addressBook, connections, choice and readiness. They share one because Run must
// decide on one view of them all: no call may start on a connection between its disproof and its end.
//
// Every call takes it, so no I/O is done under it. That includes the log, for which those parts have
// only a queue. Their unexported methods need the lock, unless they take a context or say otherwise.
type stateLock struct {
	sync.Mutex
	// changed asks Run to decide again, and decided tells that it has.
	changed wake.Bell
	decided wake.Signal
}

func (l *stateLock) with(f func()) {
	l.Lock()
	defer l.Unlock()
	f()
}

// await returns once done holds. It tests that under the lock, after each of Run's decisions.
func (l *stateLock) await(ctx context.Context, done func() bool) error {
	return l.decided.Until(ctx, func() bool {
		l.Lock()
		defer l.Unlock()
		return done()
	})
}

// A logQueue takes entries from code that holds a lock. Run writes them while it holds none.
type logQueue struct {
	mu      sync.Mutex
	entries []logEntry
}

type logEntry struct {
	level   zapcore.Level
	message string
	fields  []zap.Field
}

func (q *logQueue) add(level zapcore.Level, message string, fields ...zap.Field) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.entries = append(q.entries, logEntry{level, message, fields})
}

func (q *logQueue) writeTo(log *zap.Logger) {
	q.mu.Lock()
	entries := q.entries
	q.entries = nil
	q.mu.Unlock()
	for _, e := range entries {
		log.Log(e.level, e.message, e.fields...)
	}
}

// track keeps the time since which a condition has held, or zero.
func track(since *time.Time, holds bool, now time.Time) {
	if !holds {
		*since = time.Time{}
	} else if since.IsZero() {
		*since = now
	}
}

// lasted reports whether a tracked condition has held for d.
func lasted(since time.Time, d time.Duration, now time.Time) bool {
	return !since.IsZero() && now.Sub(since) >= d
}
