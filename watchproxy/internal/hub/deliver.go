package hub

import (
	"slices"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	// liveLookups is how many previous values a fan-out reads, while later revisions
	// wait. Watches that need more fall behind, and have them read on a ride.
	liveLookups = 1024
	// bytesPerWork is how much encoding counts as one unit of work.
	bytesPerWork = 256
)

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
	// served counts the hits that are done with. The rest is about the next one.
	served          int
	begun, resolved bool

	// lookups is how many previous values a fan-out may still read.
	lookups int
	// single and several hold the payloads last made of one change, and of more. Equal
	// hits mostly follow one another.
	single, several payloads
}

func (p *pass) begin(changes []mirror.Change, revision *wire.Revision) {
	p.serial++
	p.changes, p.revision, p.lookups = changes, revision, liveLookups
}

func (p *pass) end() {
	p.changes, p.revision, p.served, p.begun, p.resolved = nil, nil, 0, false, false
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
	for ; p.served < len(p.hits); p.served, p.begun, p.resolved = p.served+1, false, false {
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
	s, view := sh.streamOf(w), wire.Flags(w.Flags)&viewFlags
	switch {
	case w.Next > rev || s.closed:
		sh.index.Advance(p.lane)
		return nil
	case s.full() && s.taking[p.lane] != p.serial:
		// Fullness is judged once for a revision, whose events the watches share.
		sh.setAside(ref, rev)
		s.stalled.push(ref)
		return nil
	}
	if p.revision == nil {
		p.revision = wire.NewRevision(p.changes)
	}
	runs := p.hits[p.served].runs
	if view&wire.PrevKV != 0 && !p.resolved {
		if p.lane != index.Live || p.affords(runs) {
			return sh.resolve(p, runs)
		}
		sh.setAside(ref, rev)
		sh.place(ref)
		return nil
	}

	sh.index.Advance(p.lane)
	events := p.payload(runs, wire.View{Flags: view, Strip: s.Strip}, &sh.budget)
	if events == nil {
		return nil
	}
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

// affords takes the previous values of runs out of a fan-out's allowance, if it has them.
func (p *pass) affords(runs []wire.Run) bool {
	left := p.lookups
	for _, run := range runs {
		if left -= run.To - run.From; left < 0 {
			return false
		}
	}
	p.lookups = left
	return true
}

// resolve reads the previous values of the hit at hand.
func (sh *shard) resolve(p *pass, runs []wire.Run) errand {
	store, revision, runs := sh.store, p.revision, slices.Clone(runs)
	return func() func() {
		err := revision.Resolve(store, runs)
		return func() {
			if p.resolved = err == nil; err != nil {
				p.lookups = 0
				sh.noteFailure(store, err)
			}
		}
	}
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
	if payload != nil {
		*budget -= len(payload.Data) / bytesPerWork
	}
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
