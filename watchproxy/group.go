package watchproxy

import (
	"math"

	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

// maxGroup bounds the work of promoting one group.
const maxGroup = 2048

// A group is watches of one stream that go through history together. Each
// stream also has one group, with no members listed, for its other watches.
type group struct {
	id     uint32
	stream *stream
	// members lists every watch whose Group is id, and some that have left.
	members []index.Ref
	// size counts the watches whose Group is id. At 0 the group is dropped.
	size int
	// next is the first revision that the group has not been through. A member
	// still lacks only its events from max(next, its own Next).
	next int64
	// stepping is whether it takes part in the step under way.
	stepping bool
}

func (h *hub) newGroup(s *stream) *group {
	g := &group{stream: s, next: math.MaxInt64}
	if last := len(h.spare) - 1; last >= 0 {
		g.id, h.spare = h.spare[last], h.spare[:last]
		h.groups[g.id] = g
	} else {
		g.id = uint32(len(h.groups))
		h.groups = append(h.groups, g)
	}
	return g
}

func (h *hub) dropGroup(g *group) {
	if g.stream.open == g {
		g.stream.open = nil
	}
	h.groups[g.id], g.members = nil, nil
	h.spare = append(h.spare, g.id)
}

// park makes a live watch fall behind. It has had its events before rev.
func (s *stream) park(ref index.Ref, rev int64) {
	h := s.hub
	if s.open == nil || len(s.open.members) >= maxGroup {
		s.open = h.newGroup(s)
		h.fresh = append(h.fresh, s.open)
		h.work.Ring()
	}
	g, w := s.open, h.index.At(ref)
	s.advance(w, max(w.Next, rev))
	s.regroup(w, g)
	g.members, g.next = append(g.members, ref), min(g.next, w.Next)
	h.index.Move(ref, index.Behind)
}

// regroup keeps the counts that depend on a watch's group.
func (s *stream) regroup(w *index.Watch, to *group) {
	h := s.hub
	if from := h.groups[w.Group]; from != s.live {
		s.behind--
		h.behind--
		if from.size--; from.size == 0 {
			h.dropGroup(from)
		}
	}
	if w.Group = to.id; to != s.live {
		s.behind++
		h.behind++
		to.size++
	}
}

// promote makes a group's watches live. They have had every revision so far.
func (h *hub) promote(g *group) {
	s := g.stream
	for _, ref := range g.members {
		if w := h.index.At(ref); w.Group == g.id {
			s.regroup(w, s.live)
			h.index.Move(ref, index.Live)
		}
	}
	s.answerProgress()
}

// overtake cancels the watches of a group that need a compacted revision.
func (h *hub) overtake(g *group) {
	s, reached := g.stream, g.next
	notice := compactedPayload(h.compacted, "")
	g.next = math.MaxInt64
	for _, ref := range g.members {
		w := h.index.At(ref)
		if w.Group != g.id {
			continue
		}
		if next := max(reached, w.Next); next < h.compacted {
			s.retire(ref, notice, reasonCompacted)
		} else {
			g.next = min(g.next, next)
		}
	}
	s.answerProgress()
	s.kick()
}
