package hub

import (
	"cmp"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
)

// A ride goes forward through history a page at a time. Watches wait at the stop for the
// first revision that they lack, and board as the ride gets there. They leave it when it
// reaches the present, or when their stream is full. So a trip costs the history that it
// covers and the events that it delivers, however many watches wait, and wherever.
//
// The long ride sweeps up all who are far back. The short one makes brief trips for those
// who should not wait for that: watches near the head, and those that were stalled.
const (
	// After a trip that reached the present a ride rests, so that a storm of watches
	// shares few trips: for a multiple of the time that the trip took, up to a limit.
	restFactor   = 6
	maxShortRest = 25 * time.Millisecond
	maxLongRest  = 250 * time.Millisecond
)

type ride struct {
	// stops holds those who wait, in order of revision, pageSize revisions apart.
	stops    []*stop
	pageSize int64
	// releasing are the resuming streams that the next short trip is to serve, and that have
	// yet to bring their watches to its stops. Streams that resume meanwhile wait for the
	// trip after, or it might never leave.
	releasing []*Stream
	// cursor is where the last trip that was not near the head ended. The next goes on from
	// there. But while some wait near the head and others further back, they take turns.
	cursor   int64
	nearTurn bool
	restTill time.Time
	maxRest  time.Duration

	trip
	// pass has the ride's lane.
	pass pass
	// buffer belongs to the errand that reads a page.
	buffer mirror.Page
}

// A trip is the state of a ride that is under way.
type trip struct {
	// at is the first revision that riders lack, and is 0 between trips.
	at       int64
	began    time.Time
	pages    int64
	near     bool
	boarding []*stop
	riders   refs
	// page is the revisions from at that have been read.
	page [][]mirror.Change
	// pageEnd is the first revision that it does not cover.
	pageEnd int64
	// touched are the streams that have been queued events from the page.
	touched []*Stream
	// ending is set once the riders are to get off short of the present.
	ending bool
}

// A stop is the watches that wait within one page's length of revisions.
type stop struct {
	// first is the lowest revision that any of them lacks.
	first   int64
	waiting refs
}

func newRide(lane index.Lane, pageSize int64, maxRest time.Duration) *ride {
	return &ride{pass: pass{lane: lane}, pageSize: pageSize, maxRest: maxRest}
}

// find returns the place of the stop for rev, and whether there is one.
func (r *ride) find(rev int64) (int, bool) {
	return slices.BinarySearchFunc(r.stops, rev/r.pageSize, func(s *stop, page int64) int { return cmp.Compare(s.first/r.pageSize, page) })
}

// nextStop returns the place of the first stop at which nobody lacks a revision before rev.
func (r *ride) nextStop(rev int64) int {
	i, _ := slices.BinarySearchFunc(r.stops, rev, func(s *stop, rev int64) int { return cmp.Compare(s.first, rev) })
	return i
}

// await puts a watch at its stop, and reports whether nobody was waiting anywhere.
func (r *ride) await(ref index.Ref, next int64) (alone bool) {
	alone = len(r.stops) == 0
	i, found := r.find(next)
	if !found {
		r.stops = slices.Insert(r.stops, i, &stop{first: next})
	}
	r.stops[i].first = min(r.stops[i].first, next)
	r.stops[i].waiting.push(ref)
	return alone
}

func (r *ride) touch(s *Stream) {
	if !s.replayed[r.pass.lane] {
		s.replayed[r.pass.lane], r.touched = true, append(r.touched, s)
	}
}

// drive does one step of a ride. If there is none to do, it says how long that may last.
func (sh *shard) drive(r *ride, now time.Time) (_ errand, idle time.Duration) {
	lane := r.pass.lane
	if r.at == 0 {
		if idle := sh.depart(r, now); r.at == 0 {
			return nil, idle
		}
	}
	for sh.budget > 0 {
		if r.at < sh.compacted && !r.ending {
			// What was read may be incomplete, and previous values are gone.
			r.pass.end()
			r.ending, r.page = true, nil
		}
		switch {
		case len(r.boarding) > 0:
			sh.board(r)
		case len(r.page) > 0:
			if r.pass.changes == nil {
				sh.begin(&r.pass, r.page[0], nil)
			}
			next, done := sh.deliver(&r.pass)
			if !done {
				return next, 0
			}
			r.at = r.page[0][0].Rev + 1
			if r.page[0], r.page = nil, r.page[1:]; len(r.page) == 0 {
				r.at = r.pageEnd
			}
		case len(r.touched) > 0:
			sh.sendReplayed(r)
		case r.ending || r.at > sh.head || sh.index.Count(lane) == 0:
			if sh.alight(r, now); r.at == 0 {
				return nil, 0
			}
		case lane == index.Short && r.pages*r.pageSize >= 2*sh.sizes.nearHead && sh.head-r.at >= sh.sizes.nearHead:
			r.ending = true
		case !r.callAtStops():
			r.pages++
			if next := sh.readPage(r); next != nil {
				return next, 0
			}
		}
	}
	return nil, 0
}

// depart starts a trip, if it is time for one.
func (sh *shard) depart(r *ride, now time.Time) (idle time.Duration) {
	short := r.pass.lane == index.Short
	if len(r.stops) == 0 && (!short || len(r.releasing)+len(sh.resuming) == 0) {
		r.buffer = mirror.Page{}
		return never
	}
	if now.Before(r.restTill) {
		return r.restTill.Sub(now)
	}
	if short && !sh.releaseStalled(r) || len(r.stops) == 0 {
		return 0
	}

	i := r.nextStop(r.cursor)
	if i == len(r.stops) {
		i = 0
	}
	if near, _ := r.find(sh.head - sh.sizes.nearHead); short && near < len(r.stops) {
		if near > 0 {
			r.nearTurn = !r.nearTurn
		}
		r.near = near == 0 || r.nearTurn
		if r.near {
			i = near
		} else if i >= near {
			i = 0
		}
	}
	r.at, r.began = r.stops[i].first, now
	r.boarding = []*stop{r.stops[i]}
	r.stops = slices.Delete(r.stops, i, i+1)
	return 0
}

// releaseStalled reports whether it has got through the streams that are resuming.
func (sh *shard) releaseStalled(r *ride) bool {
	if len(r.releasing) == 0 {
		r.releasing, sh.resuming = sh.resuming, nil
	}
	for ; len(r.releasing) > 0; r.releasing = r.releasing[1:] {
		if !sh.spend() {
			return false
		}
		r.releasing[0].release()
	}
	r.releasing = nil
	return true
}

// callAtStops has those board who wait within the next page, and reports whether there
// are any. A stop with somebody whom the ride has passed is left for the next trip.
func (r *ride) callAtStops() bool {
	from := r.nextStop(r.at)
	to := from
	for to < len(r.stops) && r.stops[to].first < r.at+r.pageSize {
		to++
	}
	r.boarding = append(r.boarding, r.stops[from:to]...)
	r.stops = slices.Delete(r.stops, from, to)
	return to > from
}

func (sh *shard) board(r *ride) {
	waiting := &r.boarding[0].waiting
	for len(*waiting) > 0 && sh.spend() {
		// A watch that lacks more than this is a later one, and waits elsewhere.
		ref := waiting.pop()
		switch w := sh.in(index.Aside, ref); {
		case w == nil || w.Next < r.at:
		case sh.streamOf(w).full():
			sh.streamOf(w).stalled.push(ref)
		default:
			sh.index.Move(ref, r.pass.lane)
			r.riders.push(ref)
		}
	}
	if len(*waiting) == 0 {
		r.boarding = r.boarding[1:]
	}
}

// readPage takes the next page from the ring, or returns the errand that reads it.
func (sh *shard) readPage(r *ride) errand {
	// Revisions without changes make a page longer, but it never passes a stop.
	store, from := sh.store, r.at
	to := min(store.Skip(from, r.pageSize), sh.head+1)
	if i := r.nextStop(from); i < len(r.stops) {
		to = min(to, r.stops[i].first)
	}
	if page, held := sh.hub.ring.read(from, to); held {
		r.turnTo(page, to)
		return nil
	}
	return func() func() {
		err := store.ReadPage(&r.buffer, from, to)
		page := r.buffer.Revisions(make([][]mirror.Change, 0, min(to-from, r.pageSize)))
		return func() {
			switch {
			case err != nil:
				sh.noteFailure(store, err)
			case sh.store != store || from < sh.compacted:
			default:
				r.turnTo(page, r.buffer.Next)
			}
		}
	}
}

func (r *ride) turnTo(page [][]mirror.Change, end int64) {
	if r.page, r.pageEnd = page, end; len(page) == 0 {
		r.at = end
	}
}

// sendReplayed sends streams what they were queued from a page.
func (sh *shard) sendReplayed(r *ride) {
	for ; len(r.touched) > 0 && sh.spend(); r.touched = r.touched[1:] {
		s := r.touched[0]
		s.replayed[r.pass.lane] = false
		if r.at > sh.head {
			s.markCurrent(r)
		}
		s.kick()
	}
}

// markCurrent puts the ride's revision on each rider's last response, as etcd does on a
// replay. Earlier responses keep their own revision: some clients resume from the header.
func (s *Stream) markCurrent(r *ride) {
	sh, b := s.shard, s.last
	if b == nil {
		return
	}
	seen := map[int64]bool{}
	for i := len(b.entries) - 1; i >= b.replayedFrom && b.entries[i].ID != clientv3.InvalidWatchID; i-- {
		e := &b.entries[i]
		if sh.budget--; !seen[e.ID] && e.Payload.Events && sh.in(r.pass.lane, sh.index.Find(&s.set, e.ID)) != nil {
			current := *e.Payload
			current.Rev, e.Payload = r.at-1, &current
			s.progress.floor = max(s.progress.floor, current.Rev)
		}
		seen[e.ID] = true
	}
	b.replayedFrom = len(b.entries)
}

// alight lets some riders off, and ends the trip after the last.
func (sh *shard) alight(r *ride, now time.Time) {
	lane := r.pass.lane
	for sh.index.Count(lane) > 0 {
		if !sh.spend() {
			return
		}
		if ref := r.riders.pop(); sh.in(lane, ref) != nil {
			sh.setAside(ref, r.at)
			sh.place(ref)
		}
	}
	arrived := r.at > sh.head
	if arrived {
		r.restTill = now.Add(min(restFactor*now.Sub(r.began), r.maxRest))
	}
	if !r.near {
		r.cursor = r.at
		if arrived {
			r.cursor = 0
		}
	}
	r.trip = trip{}
}
