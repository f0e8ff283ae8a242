package hub

import (
	"slices"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// maxKeptHits bounds the memory that a large revision leaves in a matcher.
const maxKeptHits = 1024

// A hit is the part of a revision that concerns one target.
type hit struct {
	target index.Target
	runs   []wire.Run
}

// A matcher sorts a revision's changes by target, in memory that it reuses.
type matcher struct {
	hits []hit
	// matched counts the changes that are done with, and search is for the next.
	matched int
	search  index.Search

	targets []index.Target
	place   map[index.Target]int
}

func (m *matcher) reset() {
	if len(m.hits) > maxKeptHits {
		*m = matcher{}
	}
	m.hits, m.matched, m.search = m.hits[:0], 0, index.Search{}
	clear(m.place)
}

// match goes on until the budget is spent, and reports whether it has finished.
func (m *matcher) match(ix *index.Index, changes []mirror.Change, lane index.Lane, budget *int) bool {
	for m.matched < len(changes) && ix.Count(lane) > 0 {
		if *budget <= 0 {
			return false
		}
		var done bool
		m.targets, done = ix.Match(m.targets[:0], changes[m.matched].Key, lane, &m.search, budget)
		for _, target := range m.targets {
			m.extend(target, len(changes) > 1)
		}
		if done {
			m.matched++
		}
	}
	m.matched = len(changes)
	return true
}

// extend adds the change at hand to a target's hit.
func (m *matcher) extend(target index.Target, mayRecur bool) {
	at, seen := m.place[target]
	if !seen {
		at = len(m.hits)
		m.hits = slices.Grow(m.hits, 1)[:at+1]
		m.hits[at] = hit{target, m.hits[at].runs[:0]}
		if mayRecur {
			if m.place == nil {
				m.place = map[index.Target]int{}
			}
			m.place[target] = at
		}
	}
	runs := &m.hits[at].runs
	if last := len(*runs) - 1; last >= 0 && (*runs)[last].To == m.matched {
		(*runs)[last].To++
	} else {
		*runs = append(*runs, wire.Run{From: m.matched, To: m.matched + 1})
	}
}
