package upstream

import (
	"encoding/binary"
	"math"
	"sync/atomic"

	"golang.org/x/net/http2"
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
