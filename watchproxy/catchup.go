package watchproxy

import (
	"context"
	"slices"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

// Catching up goes in steps. A step reads a page of history without the lock,
// and gives it to every running group that is within the page. Groups take turns
// to choose the page, so one that is far back starves nobody. A group whose
// stream is full sits out, and costs nothing until the client reads again.
const (
	stepRevisions = 512
	// stepWork bounds the watches and changes visited under the lock, but for
	// the rest of the revision at hand.
	stepWork = 4096

	// Fresh groups wait, so that a storm of them shares passes over the history:
	// for a multiple of the time spent since the last were admitted, up to a limit.
	admitPatience = 6
	maxAdmitDelay = 250 * time.Millisecond
)

// catchUp serves the watches that are behind until ctx ends.
func (h *hub) catchUp(ctx context.Context) {
	var (
		page       mirror.Page
		admittedAt time.Time
		spent      time.Duration
	)
	for ctx.Err() == nil {
		began := time.Now()
		delay := min(admitPatience*spent, maxAdmitDelay) - began.Sub(admittedAt)
		if delay <= 0 && h.admit() {
			admittedAt, spent = began, 0
		}
		if h.step(&page) {
			spent += time.Since(began)
			continue
		}
		if delay <= 0 {
			page, delay = mirror.Page{}, time.Hour
		}
		h.work.Wait(ctx, delay)
	}
}

// admit starts the fresh groups whose streams have room. The others stay open,
// so that a stalled stream's watches gather in few groups.
func (h *hub) admit() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	before := len(h.running)
	h.fresh = slices.DeleteFunc(h.fresh, func(g *group) bool {
		if g.size == 0 {
			return true
		}
		if g.stream.full() {
			return false
		}
		if g.stream.open == g {
			g.stream.open = nil
		}
		h.running = append(h.running, g)
		return true
	})
	return len(h.running) > before
}

// step reports whether there was anything to do.
func (h *hub) step(page *mirror.Page) bool {
	store, from, to := h.plan()
	if store == nil || store.ReadPage(page, from, to) != nil {
		return false // A store that failed is replaced, and Adopt rings.
	}
	h.offer(store, page, from)
	return true
}

// offer serves a page, unless its store was replaced or compacted during the read.
func (h *hub) offer(store *mirror.Store, page *mirror.Page, from int64) {
	h.locked(func() {
		if h.store == store && h.compacted <= from {
			h.serve(page, from)
		}
	})
}

// plan gives the turn to the first group that can take it.
func (h *hub) plan() (store *mirror.Store, from, to int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.running = slices.DeleteFunc(h.running, func(g *group) bool { return g.size == 0 })
	turn := slices.IndexFunc(h.running, func(g *group) bool { return !g.stream.full() })
	if h.store == nil || turn < 0 {
		return nil, 0, 0
	}
	g := h.running[turn]
	if g.next < h.compacted {
		h.overtake(g)
	}
	from = min(g.next, h.rev+1)
	return h.store, from, min(from+stepRevisions, h.rev+1)
}

// serve gives out a page that starts at from.
func (h *hub) serve(page *mirror.Page, from int64) {
	var taking []*group
	queuedBefore := map[*stream]int{}
	h.running = slices.DeleteFunc(h.running, func(g *group) bool {
		g.stepping = g.size > 0 && !g.stream.full() && g.next >= from && (g.next <= page.Next || page.Next > h.rev)
		if g.stepping {
			taking = append(taking, g)
			queuedBefore[g.stream] = g.stream.queued()
		}
		return g.stepping
	})
	h.running = append(h.running, taking...)

	work, reached := 0, page.Next
	for changes := page.Changes; len(changes) > 0; {
		rev := changes[0].Rev
		if work >= stepWork {
			reached = rev
			break
		}
		n := 1
		for n < len(changes) && changes[n].Rev == rev {
			n++
		}
		work += h.deliver(changes[:n], index.Behind)
		changes = changes[n:]
	}

	for _, g := range taking {
		if !g.stepping {
			// It stopped short, for a full stream or a failed store, so is not current.
			queuedBefore[g.stream] = g.stream.queued()
		}
	}
	for s, before := range queuedBefore {
		if reached > h.rev {
			s.markCurrent(before)
		}
		s.kick()
	}
	promoted := 0
	for _, g := range taking {
		if g.stepping {
			g.stepping, g.next = false, max(g.next, reached)
			if g.next > h.rev && reached > h.rev && promoted < stepWork {
				promoted += len(g.members)
				h.promote(g)
			}
		}
	}
}

// markCurrent puts the present revision on each watch's last response among
// those queued from an offset, as etcd does on a replay. Earlier responses keep
// their own revision: some clients resume from the header.
func (s *stream) markCurrent(from int) {
	if s.queued() == from {
		return
	}
	marked := map[int64]bool{}
	for i, e := range slices.Backward((*s.entries)[from:]) {
		if !marked[e.id] {
			marked[e.id] = true
			current := *e.payload
			current.rev = s.hub.rev
			(*s.entries)[from+i].payload = &current
		}
	}
}
