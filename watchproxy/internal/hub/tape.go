package hub

import (
	"slices"

	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// A tape is the data of consecutive payloads of one watch, end to end. Streams
// that are backed up on the same keys share it: each queues one entry for its
// whole backlog, and writes it without gathering it into a buffer of its own.
//
// Its data only grows, under its shard's lock, and never moves. So a writer may
// read the part that it took while more is added.
type tape struct {
	data []byte
	// last is the payload that data ends with. No payload refers to a tape, or a
	// stream could hold on to one without being charged for it.
	last *wire.Payload
}

const (
	// maxTape bounds what a stream can hold on to without needing it.
	maxTape = 64 << 10
	// tapeGrowth is how much larger a tape is than the one before it.
	tapeGrowth = 4
)

// A deck holds the tapes that can still be added to.
type deck struct {
	// tapes has the last used first.
	tapes [32]tape
	// last is the payload last given to a live watch.
	last *wire.Payload
}

// record returns the tape that ends with p. If there is none, p goes after before.
func (d *deck) record(p, before *wire.Payload) []byte {
	if d.tapes[0].last == p {
		return d.tapes[0].data
	}
	at := slices.IndexFunc(d.tapes[:], func(t tape) bool { return t.last == p || t.last == before })
	var t tape
	if at >= 0 {
		t = d.tapes[at]
	} else {
		at = len(d.tapes) - 1
	}
	if t.last != p {
		if cap(t.data)-len(t.data) < len(p.Data) {
			t.data = make([]byte, 0, min(maxTape, tapeGrowth*max(len(t.data), len(p.Data))))
		}
		t = tape{append(t.data, p.Data...), p}
	}
	copy(d.tapes[1:], d.tapes[:at])
	d.tapes[0] = t
	return t.data
}

// queueLive is queue for a live watch's events. It uses a tape if the watch was
// the last to be given something, and another has been given the same payload. A
// stream is charged for all of each tape that it holds on to, so one that is half
// full takes no more of them.
func (s *Stream) queueLive(id int64, p *wire.Payload) {
	d := &s.shard.deck
	shared := d.last == p
	d.last = p
	if shared && s.options.Value().Joins && s.last != nil && p.Pins() == nil && len(p.Data) <= maxTape/tapeGrowth {
		if last := &s.last.entries[len(s.last.entries)-1]; last.ID == id && last.Payload.Events {
			data := d.record(p, last.Payload)
			tail := data[len(data)-len(p.Data):]
			if n := len(last.Taped); n < cap(last.Taped) && &last.Taped[:n+1][n] == &tail[0] {
				last.Payload, last.Taped = p, last.Taped[:n+len(tail)]
				return
			}
			if s.pending+entryCost+cap(data) <= bufferLimit/2 {
				s.add(wire.Entry{ID: id, Payload: p, Taped: tail}, cap(data))
				return
			}
		}
	}
	s.queue(id, p)
}
