package upstream

import (
	"context"
	"encoding/binary"
	"math"
	"sync"
	"sync/atomic"

	"golang.org/x/net/http2"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	frameHeaderSize = 9
	settingSize     = 6
)

// A frameTap follows the HTTP/2 frames that a peer sends, for what gRPC does not tell:
// how many streams the peer allows, whether answers are arriving, and how large they are.
// One goroutine may call see, while any read the results.
type frameTap struct {
	// heard grows with every piece of an answer. Pings do not count, since a balancer
	// answers those for a member that is gone.
	heard atomic.Int64
	// limit is nil until the peer has set one.
	limit  atomic.Pointer[uint32]
	queues sizeQueues

	// kind is that of the frame at hand, of whose payload left bytes are to come.
	kind http2.FrameType
	left int
	// queue is that of its stream, or nil, and last is whether it ends that stream.
	queue *sizeQueue
	last  bool
	// item gathers a frame's header, or one setting.
	item     [frameHeaderSize]byte
	gathered int
}

// streamLimit is how many streams the peer allows at once.
func (t *frameTap) streamLimit() int {
	if limit := t.limit.Load(); limit != nil {
		return int(min(*limit, math.MaxInt32))
	}
	return math.MaxInt32
}

// see takes the next bytes from the peer.
func (t *frameTap) see(p []byte) {
	for len(p) > 0 {
		var n int
		switch {
		case t.left == 0:
			n = t.seeHeader(p)
		case t.kind == http2.FrameSettings:
			n = t.seeSetting(p[:min(len(p), t.left)])
		default:
			n = min(len(p), t.left)
			t.left -= n
			if t.queue != nil && t.kind == http2.FrameData {
				t.queue.see(p[:n])
			}
		}
		if t.queue != nil && t.left == 0 {
			if t.last {
				t.queue.end()
			}
			t.queue = nil
		}
		if t.gathered == 0 && (t.kind == http2.FrameData || t.kind == http2.FrameHeaders || t.kind == http2.FrameSettings) {
			t.heard.Add(1)
		}
		p = p[n:]
	}
}

func (t *frameTap) seeHeader(p []byte) int {
	n := copy(t.item[t.gathered:], p)
	if t.gathered += n; t.gathered == frameHeaderSize {
		// The first three bytes are the payload's length, and the fourth is the kind.
		t.left, t.kind, t.gathered = int(binary.BigEndian.Uint32(t.item[:])>>8), http2.FrameType(t.item[3]), 0
		t.seeStream(http2.Flags(t.item[4]), binary.BigEndian.Uint32(t.item[5:])&math.MaxInt32)
	}
	return n
}

// seeStream finds the queue that the frame at hand concerns.
func (t *frameTap) seeStream(flags http2.Flags, stream uint32) {
	switch t.kind {
	case http2.FrameData:
		t.last = flags.Has(http2.FlagDataEndStream)
	case http2.FrameHeaders:
		t.last = flags.Has(http2.FlagHeadersEndStream)
	case http2.FrameRSTStream:
		t.last = true
	default:
		return
	}
	t.queue = t.queues.find(stream)
	if t.queue != nil && t.kind == http2.FrameData && flags.Has(http2.FlagDataPadded) {
		t.queue.end()
	}
}

func (t *frameTap) seeSetting(p []byte) int {
	n := copy(t.item[t.gathered:settingSize], p)
	t.gathered, t.left = t.gathered+n, t.left-n
	if t.gathered == settingSize && http2.SettingID(binary.BigEndian.Uint16(t.item[:])) == http2.SettingMaxConcurrentStreams {
		t.limit.Store(new(binary.BigEndian.Uint32(t.item[2:])))
	}
	if t.gathered == settingSize || t.left == 0 {
		t.gathered = 0
	}
	return n
}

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
