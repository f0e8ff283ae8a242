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
func (s *session) stream(ctx context.Context, w http.ResponseWriter, update watchproxy.Update, heartbeat time.Duration) {
	w.Header().Set("Content-Type", "text/event-stream")
	// A compressor, here or on the way, would hold events back or cost memory for
	// as long as the stream is open.
	w.Header().Set("Cache-Control", "no-store, no-transform")
	w.Header().Set("X-Accel-Buffering", "no")
	if _, err := fmt.Fprintf(w, "retry: %d\n", reconnectDelay.Milliseconds()); err != nil {
		return
	}
	for cursor := s.After; ; {
		if s.writeEvent(w, update, cursor) != nil || http.NewResponseController(w).Flush() != nil || ctx.Err() != nil {
			return
		}
		s.claim.Release()
		if update.Snapshot || update.Revision > cursor {
			cursor = update.Revision
		}
		var err error
		if update, err = s.next(ctx, heartbeat); err == nil {
			err = s.cover(update)
		}
		if err != nil {
			_, _ = fmt.Fprintf(w, ": %s\n\n", s.explain(err))
			return
		}
	}
}

// writeEvent writes an update, or a heartbeat for one that is empty, to a client
// that is at cursor.
func (s *session) writeEvent(w io.Writer, u watchproxy.Update, cursor int64) (err error) {
	switch {
	case !empty(u):
		if _, err = fmt.Fprintf(w, "event: %s\nid: %d\ndata: ", typeOf(u), u.Revision); err == nil {
			err = s.writeMessage(w, u)
		}
	default:
		// This moves a quiet client's cursor ahead of compaction, with no event. It is never left out:
		// at the start of a stream, a blank line with no id may clear the cursor.
		_, err = fmt.Fprintf(w, ": heartbeat\nid: %d\n", max(cursor, u.Revision))
	}
	if err == nil {
		_, err = io.WriteString(w, "\n")
	}
	return err
}
