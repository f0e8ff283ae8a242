package h2

import (
	"cmp"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"
)

// The flow that suits etcd's clients. With these windows, 256 streams can be held back before
// their neighbours notice.
const (
	MaxStreams   = 10_000
	StreamWindow = 256 << 10
	ConnWindow   = 64 << 20
)

const (
	// settingsTimeout is how long after its preface a peer may take to send its SETTINGS.
	settingsTimeout = 5 * time.Second

	// maxOutput is how much may wait for a connection's socket before response bodies
	// wait too. Other frames cannot wait, so at maxBacklog the connection is not read.
	maxOutput  = 64 << 10
	maxBacklog = 256 << 10

	// maxQueued is how many of a connection's requests may wait among openings before it is not
	// read. So connections take turns, and one with a few streams is always read.
	maxQueued = 8

	// maxSettings bounds the entries of a SETTINGS frame.
	maxSettings = 100

	// A frame that does no work, such as a PING, is paid for by what the server has sent,
	// or else comes out of a burst that is refilled at a fixed rate.
	overheadBurst    = 10_000
	overheadInterval = time.Millisecond
)

// These are fixed by the protocol, as long as SETTINGS say nothing else.
const (
	frameHeaderSize = 9
	maxFrameSize    = 16 << 10
	defaultWindow   = 1<<16 - 1
	maxWindow       = 1<<31 - 1
	headerTableSize = 4096
)

// A flow is what a connection's first SETTINGS allow its peer.
type flow struct {
	// streams bounds those that are open. The windows bound the request bytes that no handler
	// has read yet, of one stream and of all.
	streams, streamWindow, connWindow int32
}

// flowOf returns what net/http would allow on the server.
func flowOf(server *http.Server) flow {
	config := cmp.Or(server.HTTP2, &http.HTTP2Config{})
	choose := func(configured, least int, otherwise int32) int32 {
		if configured < least || configured > maxWindow {
			return otherwise
		}
		return int32(configured)
	}
	return flow{
		streams:      choose(config.MaxConcurrentStreams, 1, 250),
		streamWindow: choose(config.MaxReceiveBufferPerStream, returnAfter, 1<<20),
		connWindow:   choose(config.MaxReceiveBufferPerConnection, returnAfter, 1<<20),
	}
}

// maxActive bounds the streams together with those that have been reset, until their handlers
// have returned. So a peer gets no more handlers by cancelling its calls, however quickly.
func (f flow) maxActive() int { return 2 * int(f.streams) }

// Limits are the bounds that an operator chooses. All but WriteIdle must be positive.
type Limits struct {
	// Connections bounds a Server's HTTP/2 connections.
	Connections int
	// Handshakes bounds the connections that it is greeting.
	Handshakes int
	// Stall is how long a peer may leave a frame or a header block unfinished.
	Stall time.Duration
	// Unread is how long a handler may read nothing of its request once the budget has filled.
	Unread time.Duration
	// WriteIdle is how long a write to the socket may wait, on a connection that has no stream.
	// Zero or less is for ever.
	WriteIdle time.Duration
}

// A Reason is why the server has closed a connection.
type Reason int

// The reasons.
const (
	TooManyConnections Reason = iota
	TooManyHandshakes
	Malformed
	Flood
	Stalled
	reasons
)

func (r Reason) String() string {
	return [reasons]string{"max_connections", "max_handshakes", "protocol", "flood", "stalled"}[r]
}

// totals are of all Servers in the process.
var totals struct {
	connections, detached, unread atomic.Int64
	dropped                       [reasons]atomic.Int64
}

// Stats is the state of all Servers in the process.
type Stats struct {
	Connections, DetachedStreams, UnreadBytes int64
	// Dropped counts connections since the start.
	Dropped map[Reason]int64
}

// ReadStats returns the current state.
func ReadStats() Stats {
	stats := Stats{
		Connections: totals.connections.Load(), DetachedStreams: totals.detached.Load(), UnreadBytes: totals.unread.Load(),
		Dropped: map[Reason]int64{},
	}
	for r := range reasons {
		stats.Dropped[r] = totals.dropped[r].Load()
	}
	return stats
}

// An offence ends a connection. The peer is told its code and text in a GOAWAY.
type offence struct {
	reason Reason
	code   http2.ErrCode
	text   string
}

func (o *offence) Error() string { return o.text }

func malformed(code http2.ErrCode, text string) error { return &offence{Malformed, code, text} }

var (
	errFlood      = &offence{Flood, http2.ErrCodeEnhanceYourCalm, "too many frames that do no work"}
	errLongBlock  = &offence{Flood, http2.ErrCodeEnhanceYourCalm, "the header block is too long"}
	errSlowFrame  = &offence{Stalled, http2.ErrCodeEnhanceYourCalm, "a frame or a header block was left unfinished"}
	errNotReading = &offence{Stalled, http2.ErrCodeEnhanceYourCalm, "the peer does not read"}
)

// overhead is a connection's account of frames that do no work.
type overhead struct {
	// earned is how many the server's own frames have called for.
	earned int64
	// repaidAt is when the burst will be whole again.
	repaidAt instant
	// inFlight is how many bytes may have been on their way to streams that the server has reset.
	inFlight int
}

// earn allows for the answers to a frame: a PING, and window updates for its stream and
// its connection, of which a large frame may get several.
func (o *overhead) earn(size int) { o.earned += 3 + int64(size>>10) }

// discard accounts for DATA on a stream that has closed.
func (o *overhead) discard(size int) error {
	if size == 0 || size > o.inFlight {
		return o.spend(1)
	}
	o.inFlight = max(0, o.inFlight-size-frameHeaderSize)
	return nil
}

// spend fails once the peer has sent too many.
func (o *overhead) spend(frames int) error {
	if o.earned >= int64(frames) {
		o.earned -= int64(frames)
		return nil
	}
	at := now()
	o.repaidAt = max(o.repaidAt, at).add(time.Duration(frames) * overheadInterval)
	if o.repaidAt > at.add(overheadBurst*overheadInterval) {
		return errFlood
	}
	return nil
}
