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
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/snapshot"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	// readyWait is how long a request waits for a mirror that is being seeded.
	readyWait = 5 * time.Second
	// fullReplies is a handler's budget, in replies of the largest size.
	fullReplies = 16
)

var errBusy = errors.New("too many large replies are being sent; try again")

// A Handler serves the keys under Prefix, to anyone who reaches it.
type Handler struct {
	Watches *watchproxy.Proxy
	// Fault says why the mirror may be behind etcd, or is nil.
	Fault  func() error
	Prefix string
	// Heartbeat is the longest that an event stream is silent.
	Heartbeat time.Duration
	// MaxResponse bounds the keys and values of a snapshot or a long poll.
	MaxResponse int
	// MaxStreams bounds Streams, the count of requests in progress.
	MaxStreams int64
	Streams    *atomic.Int64

	once sync.Once
	// replies covers snapshots, which wait for it, and changes, which are in memory
	// already and so cannot.
	replies   *budget.Budget
	snapshots *snapshot.Pool
	verifier  *verifier
}

func (h *Handler) init() {
	h.replies = budget.New(fullReplies*min(int64(h.MaxResponse), math.MaxInt64/fullReplies), errBusy)
	h.snapshots = snapshot.NewPool(snapshot.Options{
		Encode: writeStored, Hash: hashStored, Separator: ",", Budget: h.replies, Limit: h.MaxResponse, Patience: budget.MaxWait,
	})
	h.verifier = newVerifier()
}

// A session is one request in progress.
type session struct {
	query
	handler  *Handler
	began    time.Time
	follower *watchproxy.Follower
	// cursor is where the client will be once it has the message at hand. A new client has none until
	// its snapshot.
	cursor    cursor
	hasCursor bool
	// digestIsExact says that the cursor's digest is known to be right for history, so that others may
	// be checked against it.
	digestIsExact bool
	history       watchproxy.History
	// claim covers the changes of one reply.
	claim budget.Claim
	// cutOff ends the request.
	cutOff context.CancelFunc
}

// stale reports whether etcd may have changes that the client cannot be given now.
func (s *session) stale() bool { return s.follower.Unconfirmed() || s.handler.Fault() != nil }

// cover makes room for changes that are about to be written. A revision cannot be
// split, whatever its size.
func (s *session) cover(u watchproxy.Update) error { return s.claim.Resize(sizeOf(u)) }

// ServeHTTP stops waiting for a client that does not read once the request's context ends.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx, cutOff := context.WithCancel(r.Context())
	defer cutOff()
	defer rpc.Interrupt(ctx, w, r)()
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
	h.once.Do(h.init)
	s := &session{query: q, handler: h, began: time.Now(), cursor: q.sent, hasCursor: q.Resume, claim: h.replies.Claim(), cutOff: cutOff}
	q.HashReplaced = hashStored
	// The scan of a large selection may take longer than any one wait for the mirror.
	q.Verify = func(store *mirror.Store, history watchproxy.History) (bool, error) {
		return s.verify(ctx, store, history)
	}
	s.follower = h.Watches.FollowEncoded(q.Selection, h.snapshots)
	defer s.claim.Release()
	defer s.follower.Close()

	update, err := s.start(ctx)
	switch {
	case wantsEvents(r) && !errors.Is(err, snapshot.ErrTooLarge):
		// EventSource never comes back after an error status, so it gets none for
		// a mirror that is not ready.
		s.stream(ctx, w, update)
		return
	case err == nil && !update.Snapshot:
		if update, err = s.poll(ctx); err == nil {
			err = s.cover(update)
		}
	}
	switch {
	case errors.Is(err, snapshot.ErrTooLarge):
		http.Error(w, s.explain(err), http.StatusRequestEntityTooLarge)
	case err != nil:
		unavailable(w, s.explain(err))
	default:
		w.Header().Set("Content-Type", "application/json")
		s.expectReturn()
		_ = s.writeMessage(w, s.headerOf(update), update) // A client that has gone still has its cursor.
	}
}

// start waits for the mirror for readyWait, and for a snapshot for as long as that is queued.
// It moves the cursor past what it returns, as next does.
func (s *session) start(ctx context.Context) (watchproxy.Update, error) {
	for {
		update, err := within(ctx, readyWait, s.follower.Start)
		if !s.follower.Queued() || ctx.Err() != nil {
			s.advance(update)
			return update, err
		}
	}
}

func wantsEvents(r *http.Request) bool {
	return strings.Contains(strings.ToLower(strings.Join(r.Header["Accept"], ",")), "text/event-stream")
}

// explain keeps the mirror's faults, which name etcd's addresses and users, from
// callers.
func (s *session) explain(err error) string {
	switch {
	case errors.Is(err, snapshot.ErrTooLarge):
		return fmt.Sprintf("the snapshot is over max_response_size (%d bytes); ask for a narrower prefix", s.handler.MaxResponse)
	case errors.Is(err, errBusy), errors.Is(err, snapshot.ErrBusy):
		return errBusy.Error()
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
	s.advance(update)
	return update, err
}

func empty(u watchproxy.Update) bool { return !u.Snapshot && len(u.Items) == 0 }
