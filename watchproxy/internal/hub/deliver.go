package hub

import (
	"slices"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// bytesPerWork is how much encoding counts as one unit of work.
const bytesPerWork = 256

// A pass gives one revision to the watches of one lane, in steps. No watch that needs the
// revision joins the lane meanwhile.
type pass struct {
	lane index.Lane
	// serial tells the lane's passes apart.
	serial uint64
	// changes is nil between passes. revision is made from them when first needed.
	changes  []mirror.Change
	revision *wire.Revision

	matcher
	// served counts the hits that are done with, and begun is whether the next one is.
	served int
	begun  bool

	previous previousValues
	// single and several hold the payloads last made of one change, and of more. Equal
	// hits mostly follow one another.
	single, several payloads
}

func (sh *shard) begin(p *pass, changes []mirror.Change, revision *wire.Revision) {
	p.serial++
	p.changes, p.revision, p.previous.allowance = changes, revision, sh.sizes.previous
}

func (p *pass) end() {
	p.changes, p.revision, p.served, p.begun = nil, nil, 0, false
	p.previous.reset()
	p.reset()
	p.single.use(nil)
	p.several.use(nil)
}

// deliver is one step of a pass. A watch gets all of its events in the revision, or none
// of them for now: a full stream makes it fall behind, and loses nothing.
func (sh *shard) deliver(p *pass) (_ errand, done bool) {
	ix := &sh.index
	if !p.match(ix, p.changes, p.lane, &sh.budget) {
		return nil, false
	}
	for ; p.served < len(p.hits); p.served++ {
		if !p.begun {
			p.begun = true
			ix.Begin(p.hits[p.served].target, p.lane)
			sh.budget--
		}
		for ix.Cursor(p.lane) != 0 {
			if !sh.spend() {
				return nil, false
			}
			if next := sh.visit(p, ix.Cursor(p.lane)); next != nil {
				return next, false
			}
		}
		p.begun, p.previous.verdict = false, undecided
	}
	p.end()
	if p.lane == index.Live {
		sh.deck.last = nil
	}
	return nil, true
}

// visit serves the watch at the lane's cursor and moves that on, unless it has an errand.
func (sh *shard) visit(p *pass, ref index.Ref) errand {
	w, rev := sh.index.At(ref), p.changes[0].Rev
	s, runs := sh.streamOf(w), p.hits[p.served].runs
	view := wire.View{Flags: wire.Flags(w.Flags) & viewFlags, Strip: s.options.Value().Strip}
	shown := 0
	if w.Next <= rev && !s.closed {
		shown = sh.revisionOf(p).Count(runs, view)
	}
	if shown == 0 {
		sh.index.Advance(p.lane)
		return nil
	}
	// Fullness is judged once for a revision, whose events the watches share.
	if s.full() && s.taking[p.lane] != p.serial {
		sh.setAside(ref, rev)
		s.stalled.push(ref)
		return nil
	}
	if view.Flags&wire.PrevKV != 0 {
		if p.previous.verdict == undecided {
			if next := sh.readPrevious(p); next != nil {
				return next
			}
		}
		if p.previous.verdict == tooMany {
			sh.setAside(ref, rev)
			sh.book(index.Long, ref)
			return nil
		}
	}

	sh.index.Advance(p.lane)
	events := p.payload(runs, view, &sh.budget)
	sh.events += int64(shown)
	w.Flags &^= uint8(flagQuiet)
	s.advance(w, rev+1)
	s.taking[p.lane], s.progress.floor = p.serial, max(s.progress.floor, rev)
	if p.lane == index.Live {
		s.queueLive(w.ID(), events)
		s.kick()
	} else {
		s.queue(w.ID(), events)
		sh.ride(p.lane).touch(s)
	}
	return nil
}

func (sh *shard) revisionOf(p *pass) *wire.Revision {
	switch {
	case p.revision != nil:
	case p.changes[0].Rev <= sh.compacted:
		// A shared one may still have previous values, which etcd would no longer give.
		p.revision = wire.NewRevision(p.changes)
	default:
		p.revision = sh.hub.large.of(p.changes)
	}
	return p.revision
}

func (p *pass) payload(runs []wire.Run, view wire.View, budget *int) *wire.Payload {
	made := &p.several
	if wire.Single(runs) {
		made = &p.single
	}
	made.use(runs)
	for _, m := range made.views {
		if m.view == view {
			return m.payload
		}
	}
	payload := p.revision.Payload(runs, view)
	*budget -= len(payload.Data) / bytesPerWork
	made.views = append(made.views, viewPayload{view, payload})
	return payload
}

// payloads are those of the same changes, one for each view.
type payloads struct {
	runs  []wire.Run
	views []viewPayload
}

type viewPayload struct {
	view    wire.View
	payload *wire.Payload
}

func (ps *payloads) use(runs []wire.Run) {
	if !slices.Equal(runs, ps.runs) {
		clear(ps.views)
		ps.runs, ps.views = runs, ps.views[:0]
	}
}
