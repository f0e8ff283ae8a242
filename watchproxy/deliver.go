package watchproxy

import (
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

// A run is changes[from:to] of one revision. A revision with many changes
// deletes keys in order, so a range matches one run of it however large it is.
type run struct{ from, to int }

// A hit is the part of a revision that concerns one target.
type hit struct {
	target index.Target
	runs   []run
}

// A matcher sorts a revision's changes by target, in memory that it reuses.
type matcher struct {
	hits    []hit
	targets []index.Target
	place   map[index.Target]int
}

// maxKeptHits bounds the memory that a large revision leaves in a matcher.
const maxKeptHits = 1024

func (m *matcher) match(ix *index.Index, changes []mirror.Change, lane index.Lane) []hit {
	if m.place == nil || len(m.hits) > maxKeptHits {
		*m = matcher{place: map[index.Target]int{}}
	}
	m.hits = m.hits[:0]
	clear(m.place)
	for i := range changes {
		m.targets = ix.Match(m.targets[:0], changes[i].Key, lane)
		for _, target := range m.targets {
			at, seen := m.place[target]
			if !seen {
				at = m.add(target)
				if len(changes) > 1 {
					m.place[target] = at
				}
			}
			runs := &m.hits[at].runs
			if last := len(*runs) - 1; last >= 0 && (*runs)[last].to == i {
				(*runs)[last].to++
			} else {
				*runs = append(*runs, run{i, i + 1})
			}
		}
	}
	return m.hits
}

func (m *matcher) add(target index.Target) int {
	at := len(m.hits)
	if at < cap(m.hits) {
		m.hits = m.hits[:at+1]
	} else {
		m.hits = append(m.hits, hit{})
	}
	m.hits[at] = hit{target, m.hits[at].runs[:0]}
	return at
}

// deliver queues one revision for the watches of a lane, and returns a measure
// of the work done. A watch gets all of its events in the revision, or none of
// them for now: a full stream makes it fall behind, and loses nothing.
func (h *hub) deliver(changes []mirror.Change, lane index.Lane) (work int) {
	rev := changes[0].Rev
	enc := encoder{store: h.store, changes: changes}
	for _, hit := range h.matcher.match(&h.index, changes, lane) {
		enc.use(hit.runs)
		for ref, w := range h.index.Watches(hit.target, lane) {
			work++
			g := h.groups[w.Group]
			if w.Next > rev || lane == index.Behind && (!g.stepping || g.next > rev) {
				continue
			}
			s := g.stream
			var events *payload
			if !s.full() {
				events = enc.payload(view{watchFlags(w.Flags) & viewFlags, len(s.namespace)})
			}
			switch {
			case events == nil && lane == index.Live:
				s.park(ref, rev)
			case events == nil:
				g.stepping, g.next = false, rev
			case len(events.data) > 0:
				w.Flags &^= uint8(flagQuiet)
				if lane == index.Behind {
					s.queue(w.ID(), events)
					// The group may stop in this revision, and go over it again.
					s.advance(w, rev+1)
				} else {
					s.queueLive(w.ID(), events)
					s.kickLater()
				}
			}
		}
	}
	return work + len(changes)
}
