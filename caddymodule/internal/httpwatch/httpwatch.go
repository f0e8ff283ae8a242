// Package httpwatch offers one prefix over plain HTTP, as server-sent events and
// by long polling. A client that keeps its cursor misses no change.
package httpwatch

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	// readyWait is how long a request waits for a mirror that is being seeded.
	readyWait = 5 * time.Second
	// fullReplies is how many replies of the largest size a handler holds at once.
	fullReplies = 16
)

var (
	errTooLarge = errors.New("the snapshot is over max_response_size")
	errBusy     = errors.New("too many large replies are being sent; try again")
)

// A Handler serves the keys under Prefix, to anyone who reaches it.
type Handler struct {
	Watches *watchproxy.Proxy
	Prefix  string
	// Heartbeat is the longest that an event stream is silent.
	Heartbeat time.Duration
	// MaxResponse bounds the keys and values of a snapshot or a long poll.
	MaxResponse int
	// MaxStreams bounds Streams, the count of requests in progress.
	MaxStreams int64
	Streams    *atomic.Int64

	once    sync.Once
	replies *budget.Budget
}

// A session is one request in progress.
type session struct {
	query
	began    time.Time
	follower *watchproxy.Follower
	// limit bounds one reply, and claim covers it.
	limit int
	claim budget.Claim
}

// admit makes room for a reply of size bytes.
func (s *session) admit(size int) error {
	if size > s.limit {
		return fmt.Errorf("%w (%d bytes); ask for a narrower prefix", errTooLarge, s.limit)
	}
	return s.claim.Resize(size)
}

// cover makes room for an update that is about to be written. A snapshot has been
// admitted already, and a revision cannot be split, whatever its size.
func (s *session) cover(u watchproxy.Update) error {
	if u.Snapshot {
		return nil
	}
	return s.claim.Resize(sizeOf(u))
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	q, err := parseQuery(h.Prefix, r.URL.RawQuery, r.Header.Get("Last-Event-ID"))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	defer h.Streams.Add(-1)
	if h.Streams.Add(1) > h.MaxStreams {
		unavailable(w, fmt.Sprintf("the watch has reached max_streams (%d)", h.MaxStreams))
		return
	}
	h.once.Do(func() {
		h.replies = budget.New(fullReplies*min(int64(h.MaxResponse), math.MaxInt64/fullReplies), errBusy)
	})
	s := &session{query: q, began: time.Now(), limit: h.MaxResponse, claim: h.replies.Claim()}
	defer s.claim.Release()
	s.Admit = s.admit
	s.follower = h.Watches.Follow(s.Selection)
	defer s.follower.Close()

	update, err := within(r.Context(), readyWait, s.follower.Start)
	switch {
	case wantsEvents(r) && !errors.Is(err, errTooLarge):
		// EventSource never comes back after an error status, so it gets none for
		// a mirror that is not ready.
		s.stream(r.Context(), w, update, h.Heartbeat)
		return
	case err == nil && !update.Snapshot:
		if update, err = s.poll(r.Context()); err == nil {
			err = s.cover(update)
		}
	}
	switch {
	case errors.Is(err, errTooLarge):
		http.Error(w, explain(err), http.StatusRequestEntityTooLarge)
	case err != nil:
		unavailable(w, explain(err))
	default:
		w.Header().Set("Content-Type", "application/json")
		_ = writeMessage(w, update) // A client that has gone still has its cursor.
	}
}

func wantsEvents(r *http.Request) bool {
	return strings.Contains(strings.ToLower(strings.Join(r.Header["Accept"], ",")), "text/event-stream")
}

// explain keeps the mirror's faults, which name etcd's addresses and users, from
// callers.
func explain(err error) string {
	if errors.Is(err, errTooLarge) || errors.Is(err, errBusy) {
		return err.Error()
	}
	return "the mirror of etcd is not ready"
}

func unavailable(w http.ResponseWriter, why string) {
	w.Header().Set("Retry-After", "1")
	http.Error(w, why, http.StatusServiceUnavailable)
}

func within(ctx context.Context, d time.Duration, f func(context.Context) (watchproxy.Update, error)) (watchproxy.Update, error) {
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	return f(ctx)
}

// next returns an update without items, at the follower's position, if there is
// none within d or ctx ends. A snapshot that has fallen due gets time of its own.
func (s *session) next(ctx context.Context, d time.Duration) (watchproxy.Update, error) {
	update, err := within(ctx, d, s.follower.Next)
	if errors.Is(err, context.DeadlineExceeded) {
		update, err = within(ctx, readyWait, s.follower.Start)
	}
	if ctx.Err() != nil || errors.Is(err, context.DeadlineExceeded) {
		err = nil
	}
	if err == nil && empty(update) {
		update.Revision, _ = s.follower.Position()
	}
	return update, err
}

func empty(u watchproxy.Update) bool { return !u.Snapshot && len(u.Items) == 0 }
