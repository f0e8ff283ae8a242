package watchproxy

// A tape is the data of consecutive payloads of one watch, end to end. Streams
// that are backed up on the same keys share it: each queues one entry for its
// whole backlog, and writes it without gathering it into a buffer of its own.
//
// A tape only grows, under the hub's lock, and never moves. So a writer may read
// the part that it took while more is added.
type tape []byte

const (
	// maxTape bounds what a stream can hold on to without needing it.
	maxTape = 64 << 10
	// tapeGrowth is how much larger a tape is than the one before it.
	tapeGrowth = 4
)

// record copies p's data to a tape, after that of before if there is room.
func (p *payload) record(before *payload) {
	t := before.tape
	if before.followed || cap(t)-len(t) < len(p.data) {
		t = make(tape, 0, min(maxTape, tapeGrowth*max(len(t), len(p.data))))
	} else {
		before.followed = true
	}
	p.tape = append(t, p.data...)
}

// follows reports whether p's data comes straight after before's on one tape.
// Both must have been recorded.
func (p *payload) follows(before *payload) bool {
	return &p.tape[0] == &before.tape[0] && len(p.tape) == len(before.tape)+len(p.data)
}

// queueLive is queue for a live watch's events. It uses a tape if the watch was
// the last to be given something. A stream is charged for all of a tape that it
// holds on to, so one that is half full takes no more of them.
func (s *stream) queueLive(id int64, p *payload) {
	if s.joins && s.entries != nil && len(p.data) <= maxTape/tapeGrowth {
		if last := &(*s.entries)[len(*s.entries)-1]; last.id == id && last.payload.events {
			if p.tape == nil {
				p.record(last.payload)
			}
			if last.span > 0 && p.follows(last.payload) {
				last.payload, last.span = p, last.span+len(p.data)
				return
			}
			if cost := entryCost + cap(p.tape); !s.closed && s.pending+cost <= bufferLimit/2 {
				*s.entries = append(*s.entries, entry{id, p, len(p.data)})
				s.pending += cost
				return
			}
		}
	}
	s.queue(id, p)
}
