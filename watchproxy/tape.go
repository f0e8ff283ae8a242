package watchproxy

import "slices"

// A tape is the data of consecutive payloads of one watch, end to end. Streams
// that are backed up on the same keys share it: each queues one entry for its
// whole backlog, and writes it without gathering it into a buffer of its own.
//
// Its data only grows, under the hub's lock, and never moves. So a writer may
// read the part that it took while more is added.
type tape struct {
	data []byte
	// last is the payload that data ends with. No payload refers to a tape, or a
	// stream could hold on to one without being charged for it.
	last *payload
}

const (
	// maxTape bounds what a stream can hold on to without needing it.
	maxTape = 64 << 10
	// tapeGrowth is how much larger a tape is than the one before it.
	tapeGrowth = 4
)

// A deck holds the tapes that can still be added to, the last used first.
type deck [32]tape

// record returns the tape that ends with p. If there is none, p goes after before.
func (d *deck) record(p, before *payload) []byte {
	if d[0].last == p {
		return d[0].data
	}
	at := slices.IndexFunc(d[:], func(t tape) bool { return t.last == p || t.last == before })
	var t tape
	if at >= 0 {
		t = d[at]
	} else {
		at = len(d) - 1
	}
	if t.last != p {
		if cap(t.data)-len(t.data) < len(p.data) {
			t.data = make([]byte, 0, min(maxTape, tapeGrowth*max(len(t.data), len(p.data))))
		}
		t = tape{append(t.data, p.data...), p}
	}
	copy(d[1:], d[:at])
	d[0] = t
	return t.data
}

// queueLive is queue for a live watch's events. It uses a tape if the watch was
// the last to be given something, and another has been given the same payload. A
// stream is charged for all of each tape that it holds on to, so one that is half
// full takes no more of them.
func (s *stream) queueLive(id int64, p *payload) {
	h := s.hub
	shared := h.lastLive == p
	h.lastLive = p
	if shared && s.joins && !s.closed && s.entries != nil && len(p.data) <= maxTape/tapeGrowth {
		if last := &(*s.entries)[len(*s.entries)-1]; last.id == id && last.payload.events {
			data := h.deck.record(p, last.payload)
			tail := data[len(data)-len(p.data):]
			if n := len(last.taped); n < cap(last.taped) && &last.taped[:n+1][n] == &tail[0] {
				last.payload, last.taped = p, last.taped[:n+len(tail)]
				return
			}
			if cost := entryCost + cap(data); s.pending+cost <= bufferLimit/2 {
				*s.entries = append(*s.entries, entry{id, p, tail})
				s.pending += cost
				return
			}
		}
	}
	s.queue(id, p)
}
