package h2

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// An Owner looks after a detached stream.
type Owner interface {
	// Run is called when the handler has returned, when more of the request has come, when
	// the stream has closed, and after Wake. It may block. Calls do not overlap, and they
	// stop with Finish.
	Run()
	// Stalled is called before a Write waits for the stream's own window, which does not hold
	// up the connection's other streams. It runs under a lock, and must not block.
	Stalled()
}

type streamKey struct{}

// StreamOf returns the stream of a request that this server has received, or nil.
func StreamOf(ctx context.Context) *Stream {
	s, _ := ctx.Value(streamKey{}).(*Stream)
	return s
}

// IsBody reports whether body is the request's own, so that reading the stream bypasses nothing.
func (s *Stream) IsBody(r io.Reader) bool {
	own, ok := r.(*body)
	return ok && own.stream == s
}

// Connection is a number that only the streams of one connection share.
func (s *Stream) Connection() uint64 { return s.conn.id }

// Detach keeps the stream open after its handler returns, and gives it to owner, which must
// call Finish. cancel is called when the stream closes.
//
// The handler must have written a 200 and no body. If the response turns out to be anything
// else, it is sent as usual, and owner finds the stream closed. The methods below are for
// owner, from its first Run.
func (s *Stream) Detach(owner Owner, cancel context.CancelCauseFunc) {
	s.conn.locked(func() {
		s.owner, s.cancel, s.trailer, s.conn.hadDetached = owner, cancel, nil, true
		totals.detached.Add(1)
		if s.err != nil {
			cancel(nil)
		}
	})
}

// Wake has the owner run, so that it can end the stream. It does not block, and may be called at any time.
func (s *Stream) Wake() {
	s.conn.locked(func() {
		if s.summon() {
			endings.add(s.runOwner)
		}
	})
}

// summon needs the lock. It reports whether the caller must start runOwner.
func (s *Stream) summon() bool {
	if s.running {
		s.again = true
		return false
	}
	s.running = true
	return true
}

func (s *Stream) runOwner() {
	defer contain.Handle(s.conn.fail)
	for owner := s.nextRun(true); owner != nil; owner = s.nextRun(false) {
		owner.Run()
	}
}

// nextRun returns the owner if it is to run. After Finish, running stays set for good.
func (s *Stream) nextRun(first bool) Owner {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if s.owner != nil && !first && !s.again {
		s.running = false
		return nil
	}
	s.again = false
	return s.owner
}

// ReadAvailable is Read, but returns no bytes and no error where that would wait.
func (s *Stream) ReadAvailable(p []byte) (int, error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	return s.take(p)
}

// Write adds to the response. It waits for the peer's windows, but not for the socket, and
// must be followed by a flush. One goroutine may write at a time.
func (s *Stream) Write(p []byte) (int, error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	if err := s.send(p, false); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Flush sends what the connection's streams have written.
func (s *Stream) Flush() error {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.conn.flush()
	return s.err
}

// FlushSoon is Flush in the background, so that what is written next can leave with it.
func (s *Stream) FlushSoon() { s.conn.locked(s.conn.flushSoon) }

// LimitWaits has the stream reset if a Write waits for the peer after so long, or after an
// earlier limit. Like Wake, it may be called at any time.
func (s *Stream) LimitWaits(most time.Duration) {
	s.conn.locked(func() {
		if s.owner != nil {
			s.writeDeadline = earlier(s.writeDeadline, after(most))
			s.changed.Broadcast()
		}
	})
}

// Finish ends the response with a trailer. If nothing has been written, that is sent as a part
// of the header, as gRPC has it. It must be called from Run.
func (s *Stream) Finish(trailer http.Header) {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	block := s.head
	for name, values := range trailer {
		block = appendTrailer(block, name, values)
	}
	if s.head != nil {
		s.head, block = block, nil
	}
	s.end(nil, block)
	s.owner = nil
	totals.detached.Add(-1)
	s.retire()
	c.flushSoon()
}
