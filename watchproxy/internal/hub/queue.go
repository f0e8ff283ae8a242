package hub

import (
	"sync"

	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	// bufferLimit is how many bytes may wait for one stream before its watches
	// fall behind. One revision can take a stream past it.
	bufferLimit = 1 << 20
	// requestLimit is where a stream's requests stop being read. It is higher, so
	// that a long replay does not keep a cancel waiting.
	requestLimit = 2 * bufferLimit
	// entryCost is charged for each response on top of its data.
	entryCost = 64
	// batchEntries bounds a batch, so that a queue grows without being copied.
	batchEntries = 4096
)

// A Batch is consecutive responses of one stream.
type Batch struct {
	stream  *Stream
	entries []wire.Entry
	next    *Batch
	// cost is what the stream is charged for it, which includes the revision pinned.
	cost   int
	pinned *wire.Revision
	// replayedFrom is where the entries start that markCurrent has not seen.
	replayedFrom int
	// othersWait is set when it is taken.
	othersWait bool
}

// batches holds the memory of queues, which an idle stream does not keep.
var batches = sync.Pool{New: func() any { return new(Batch) }}

// Send gives the responses to their stream's client.
func (b *Batch) Send() { b.stream.client.Send(b.entries, b.othersWait) }

func (b *Batch) recycle() {
	clear(b.entries)
	*b = Batch{entries: b.entries[:0]}
	batches.Put(b)
}

// An outbox is the responses that wait for a stream.
type outbox struct {
	first, last *Batch
	// pending is the cost of those, and of the batch that is being sent.
	pending int
	// ready is whether the stream is in its connection's queue, and sending whether a
	// batch is out. It is never both.
	ready, sending bool
	// closed is whether the stream has ended, and takes no more.
	closed    bool
	nextReady *Stream
}

func (s *Stream) full() bool { return s.pending >= bufferLimit }

// queue adds a response. It need not be sent before the next kick.
func (s *Stream) queue(id int64, p *wire.Payload) {
	s.add(wire.Entry{ID: id, Payload: p}, len(p.Data))
}

func (s *Stream) add(e wire.Entry, size int) {
	if s.closed {
		return
	}
	b := s.last
	if b == nil || len(b.entries) == batchEntries {
		b = batches.Get().(*Batch)
		if b.stream = s; s.last == nil {
			s.first = b
		} else {
			s.last.next = b
		}
		s.last = b
	}
	if pins := e.Payload.Pins(); pins != nil && pins != b.pinned {
		b.pinned, size = pins, size+pins.Size()
	}
	b.entries = append(b.entries, e)
	b.cost += entryCost + size
	s.pending += entryCost + size
}

// kick has what is queued sent.
func (s *Stream) kick() {
	if !s.ready && !s.sending && s.hasOutput() {
		if s.conn.first == nil {
			s.shard.woken = append(s.shard.woken, s.conn)
		}
		s.conn.push(s)
	}
}

func (s *Stream) hasOutput() bool { return s.first != nil || s.progress.notifying && !s.closed }

// takeBatch is for a stream that has just left its connection's queue.
func (s *Stream) takeBatch() *Batch {
	s.notifySome()
	b := s.first
	if b == nil {
		if s.hasOutput() {
			s.conn.push(s)
		}
		s.changed.Broadcast()
		return nil
	}
	if s.first, b.next, s.sending = b.next, nil, true; s.first == nil {
		s.last = nil
	}
	return b
}

// sent takes note that the batch that was out has been written.
func (s *Stream) sent(cost int) {
	s.pending, s.sending = s.pending-cost, false
	s.resume()
	if s.hasOutput() {
		s.conn.push(s)
	}
}
