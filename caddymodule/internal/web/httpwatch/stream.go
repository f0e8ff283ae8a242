package httpwatch

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// reconnectDelay is what EventSource is told to wait.
const reconnectDelay = 500 * time.Millisecond

// stream sends update, if that is a snapshot, and then all that follow.
func (s *session) stream(ctx context.Context, w http.ResponseWriter, update watchproxy.Update) {
	w.Header().Set("Content-Type", "text/event-stream")
	// A compressor, here or on the way, would hold events back or cost memory for
	// as long as the stream is open.
	w.Header().Set("Cache-Control", "no-store, no-transform")
	w.Header().Set("X-Accel-Buffering", "no")
	if _, err := fmt.Fprintf(w, "retry: %d\n", reconnectDelay.Milliseconds()); err != nil {
		return
	}
	for wasStale := false; ; {
		h := s.headerOf(update)
		err := s.writeEvent(w, h, update, wasStale)
		if err != nil || http.NewResponseController(w).Flush() != nil || ctx.Err() != nil {
			return
		}
		s.claim.Release()
		wasStale = h.stale && s.hasCursor
		update, err = s.next(ctx, s.handler.Heartbeat)
		if err == nil {
			err = s.cover(update)
		}
		if err != nil {
			_, _ = fmt.Fprintf(w, ": %s\n\n", s.explain(err))
			return
		}
	}
}

// writeEvent writes an update. For one that is empty it writes a heartbeat, or a status if the
// client has yet to learn that it has become stale, or current again.
func (s *session) writeEvent(w io.Writer, h header, u watchproxy.Update, wasStale bool) error {
	switch {
	case !s.hasCursor:
		_, err := io.WriteString(w, ": heartbeat\n\n")
		return err
	case empty(u) && h.stale == wasStale:
		// This moves a quiet client's cursor ahead of compaction, with no event. It is never left out:
		// at the start of a stream, a blank line with no id may clear the cursor.
		_, err := fmt.Fprintf(w, ": heartbeat\nid: %s\n\n", h.cursor)
		return err
	case empty(u):
		h.kind = "status"
	}
	_, err := fmt.Fprintf(w, "event: %s\nid: %s\ndata: ", h.kind, h.cursor)
	if err == nil {
		err = s.writeMessage(w, h, u)
	}
	if err == nil {
		_, err = io.WriteString(w, "\n")
	}
	return err
}
