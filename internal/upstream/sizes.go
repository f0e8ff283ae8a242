package upstream

import (
	"context"
	"encoding/binary"
	"math"
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// messagePrefixSize is that of a gRPC message's flag and length.
const messagePrefixSize = 5

// A sizeQueue has the sizes of the messages that have begun to arrive on one stream, and
// that its call has not yet asked for. The stream's window bounds their number.
type sizeQueue struct {
	// prefix gathers the start of a message, of whose body left bytes are to come. These
	// three belong to the connection's reader.
	prefix   [messagePrefixSize]byte
	gathered int
	left     int

	// stream and removed are guarded by the lock of the connection's sizeQueues.
	stream  uint32
	removed bool

	changed wake.Signal
	// mu guards the rest.
	mu    sync.Mutex
	sizes []int
	// ended says that no more sizes will be added.
	ended bool
}

// see takes the next bytes of the stream's data.
func (q *sizeQueue) see(p []byte) {
	for len(p) > 0 {
		n := min(len(p), q.left)
		q.left -= n
		if n == 0 {
			n = copy(q.prefix[q.gathered:], p)
			q.gathered += n
		}
		if q.gathered == messagePrefixSize {
			q.gathered, q.left = 0, int(min(binary.BigEndian.Uint32(q.prefix[1:]), math.MaxInt32))
			q.add(q.left)
		}
		p = p[n:]
	}
}

func (q *sizeQueue) add(size int) {
	defer q.changed.Broadcast()
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.ended {
		q.sizes = append(q.sizes, size)
	}
}

func (q *sizeQueue) end() {
	defer q.changed.Broadcast()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ended = true
}

// next waits for the size of the next message. It returns 0 if that will not be known.
func (q *sizeQueue) next(ctx context.Context) (size int) {
	_ = q.changed.Until(ctx, func() bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		if len(q.sizes) == 0 {
			return q.ended
		}
		size, q.sizes = q.sizes[0], q.sizes[1:]
		return true
	})
	return size
}

// sizeQueues has the queues of one connection, by stream ID. The zero value is ready.
type sizeQueues struct {
	mu       sync.Mutex
	byStream map[uint32]*sizeQueue
}

// add has q follow a stream, unless it has been removed already. It must come before the
// request is sent, so that no part of the answer is missed.
func (s *sizeQueues) add(stream uint32, q *sizeQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byStream == nil {
		s.byStream = map[uint32]*sizeQueue{}
	}
	if !q.removed {
		q.stream, s.byStream[stream] = stream, q
	}
}

// find returns nil for a stream whose sizes nobody wants.
func (s *sizeQueues) find(stream uint32) *sizeQueue {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byStream[stream]
}

func (s *sizeQueues) remove(q *sizeQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	q.removed = true
	delete(s.byStream, q.stream)
}

// endAll is for when the connection closes.
func (s *sizeQueues) endAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, q := range s.byStream {
		q.end()
	}
}
