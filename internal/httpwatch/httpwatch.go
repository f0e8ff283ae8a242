// Package httpwatch offers one prefix over plain HTTP, as server-sent events and
// by long polling. A client that keeps its cursor misses no change.
package httpwatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	// readyWait is how long a request waits for a mirror that is being seeded.
	readyWait = 5 * time.Second
	// gatherWait is how long a reply waits for history that is still being read.
	gatherWait = 500 * time.Millisecond
	// reconnectDelay is what EventSource is told to wait, in milliseconds.
	reconnectDelay = 500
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
	q.MaxSnapshot = h.MaxResponse
	f := h.Watches.Follow(q.Selection)
	defer f.Close()

	snapshot, err := within(r.Context(), readyWait, f.Start)
	switch {
	case strings.Contains(r.Header.Get("Accept"), "text/event-stream") && !errors.Is(err, watchproxy.ErrTooLarge):
		// EventSource never comes back after an error status, so it gets none for
		// what may pass.
		h.stream(r.Context(), w, f, snapshot)
		return
	case err == nil && !snapshot.Snapshot:
		snapshot, err = h.poll(r.Context(), f, q.timeout)
	}
	switch {
	case errors.Is(err, watchproxy.ErrTooLarge):
		http.Error(w, h.tooLarge(), http.StatusRequestEntityTooLarge)
	case err != nil:
		unavailable(w, "the mirror of etcd is not ready")
	default:
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(messageOf(snapshot))
	}
}

func (h *Handler) tooLarge() string {
	return fmt.Sprintf("the snapshot is over max_response_size (%d bytes); ask for a narrower prefix", h.MaxResponse)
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
// none within d. A snapshot that has fallen due gets time of its own.
func next(ctx context.Context, f *watchproxy.Follower, d time.Duration) (watchproxy.Update, error) {
	update, err := within(ctx, d, f.Next)
	if errors.Is(err, context.DeadlineExceeded) {
		update, err = within(ctx, readyWait, f.Start)
	}
	if ctx.Err() != nil && err != nil || errors.Is(err, context.DeadlineExceeded) {
		err = nil
	}
	if err == nil && empty(update) {
		update.Revision, _ = f.Position()
	}
	return update, err
}

func empty(u watchproxy.Update) bool { return !u.Snapshot && len(u.Items) == 0 }

// poll waits for a change, and adds those that follow it without a wait.
func (h *Handler) poll(ctx context.Context, f *watchproxy.Follower, timeout time.Duration) (watchproxy.Update, error) {
	if _, current := f.Position(); !current {
		timeout = max(timeout, gatherWait)
	}
	all, err := next(ctx, f, timeout)
	if err != nil || all.Snapshot || empty(all) {
		return all, err
	}
	size := sizeOf(all)
	for deadline := time.Now().Add(gatherWait); time.Now().Before(deadline); {
		if _, current := f.Position(); current {
			break
		}
		// A follower that is behind may turn out to have missed nothing more.
		more, err := within(ctx, time.Millisecond, f.Next)
		if errors.Is(err, context.DeadlineExceeded) {
			continue
		}
		// What does not fit is the next poll's, as is a snapshot or an error.
		if size += sizeOf(more); err != nil || more.Snapshot || size > h.MaxResponse {
			break
		}
		all.Revision, all.Items = more.Revision, append(all.Items, more.Items...)
	}
	return all, nil
}

func sizeOf(u watchproxy.Update) (size int) {
	for _, item := range u.Items {
		size += item.Size()
	}
	return size
}

// stream sends first, if that is a snapshot, and then every update.
func (h *Handler) stream(ctx context.Context, w http.ResponseWriter, f *watchproxy.Follower, first watchproxy.Update) {
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Cache-Control", "no-store, no-transform")
	_, err := fmt.Fprintf(w, "retry: %d\n", reconnectDelay)
	sent, _ := f.Position()
	for update := first; err == nil && ctx.Err() == nil; {
		switch {
		case !empty(update):
			m := messageOf(update)
			_, _ = fmt.Fprintf(w, "event: %s\nid: %d\ndata: ", m.Type, m.Revision)
			_ = json.NewEncoder(w).Encode(m)
		case update.Revision > sent:
			// This moves a quiet client's cursor ahead of compaction, with no event.
			_, _ = fmt.Fprintf(w, ": heartbeat\nid: %d\n", update.Revision)
		default:
			_, _ = fmt.Fprint(w, ": heartbeat\n")
		}
		if update.Snapshot || update.Revision > sent {
			sent = update.Revision
		}
		_, _ = fmt.Fprint(w, "\n")
		if err = http.NewResponseController(w).Flush(); err == nil {
			update, err = next(ctx, f, h.Heartbeat)
		}
	}
	if errors.Is(err, watchproxy.ErrTooLarge) {
		_, _ = fmt.Fprintf(w, ": %s\n\n", h.tooLarge())
	}
}
