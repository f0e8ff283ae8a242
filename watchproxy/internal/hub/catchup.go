package hub

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

const (
	// lookupBatch is how many keys one errand looks up.
	lookupBatch = 256
	// resumeBatch is how many of one stream's stalled watches go on at a time. More would
	// only find it full again.
	resumeBatch = 4096
)

// A backlog is where a shard's watches wait that are not live.
type backlog struct {
	// rides are the short and the long one, and turn says whose step is next.
	rides [2]*ride
	turn  int
	// unplaced wait for place, and lookups for lookUp.
	unplaced, lookups refs
	// resuming are the streams that have both room and stalled watches.
	resuming []*Stream
	// storeFailed is set when the store cannot be read, until it is replaced.
	storeFailed bool
}

// refs is a queue of watches. They are not taken out when they end or move, so whoever
// pops one looks at what it is now.
type refs []index.Ref

func (q *refs) push(ref index.Ref) { *q = append(*q, ref) }

func (q *refs) pop() index.Ref {
	ref := (*q)[0]
	if *q = (*q)[1:]; len(*q) == 0 {
		*q = nil
	}
	return ref
}

func (sh *shard) ride(lane index.Lane) *ride { return sh.rides[lane-index.Short] }

func (sh *shard) noteFailure(store *mirror.Store, err error) {
	if sh.store == store && errors.Is(err, mirror.ErrStore) {
		sh.storeFailed = true
	}
}

// in returns the watch that ref names, if that is in the lane.
func (sh *shard) in(lane index.Lane, ref index.Ref) *index.Watch {
	if w := sh.index.Active(ref); w != nil && w.Lane() == lane {
		return w
	}
	return nil
}

// setAside takes a watch out of everybody's way. It has had its events before rev.
func (sh *shard) setAside(ref index.Ref, rev int64) {
	w := sh.index.At(ref)
	s := sh.streamOf(w)
	if w.Lane() == index.Live {
		s.behind++
	}
	s.advance(w, max(w.Next, rev))
	sh.index.Move(ref, index.Aside)
}

// place sends a watch that is aside on its way.
func (sh *shard) place(ref index.Ref) {
	w := sh.index.At(ref)
	switch distance := sh.head - w.Next; {
	case distance < 0:
		s := sh.streamOf(w)
		sh.index.Move(ref, index.Live)
		if s.behind--; s.behind == 0 {
			s.answerProgress()
			s.changed.Broadcast()
		}
	case w.Next < sh.compacted, distance > max(sh.sizes.nearHead, sh.sizes.lookup*int64(sh.behind())):
		sh.lookups.push(ref)
		sh.work.Ring()
	default:
		sh.book(sh.laneFor(w), ref)
	}
}

// laneFor names the ride that suits a watch.
func (sh *shard) laneFor(w *index.Watch) index.Lane {
	if sh.head-w.Next < sh.sizes.nearHead {
		return index.Short
	}
	return index.Long
}

// book has a watch that is aside wait for a ride.
func (sh *shard) book(lane index.Lane, ref index.Ref) {
	if sh.ride(lane).await(ref, sh.index.At(ref).Next) {
		sh.work.Ring()
	}
}

// resume has the stream's stalled watches go on, if it has room.
func (s *Stream) resume() {
	if sh := s.shard; len(s.stalled) > 0 && !s.full() && !s.resuming {
		s.resuming, sh.resuming = true, append(sh.resuming, s)
		sh.work.Ring()
	}
}

// release gives some of a stream's stalled watches to the short ride, however far back
// they are. They are likely to fill the stream again soon, and each such turn should not
// have to wait for a whole sweep.
func (s *Stream) release() {
	sh := s.shard
	s.resuming = false
	for n := 0; n < min(resumeBatch, sh.sizes.step) && len(s.stalled) > 0 && !s.full(); n++ {
		sh.budget--
		ref := s.stalled.pop()
		if w := sh.in(index.Aside, ref); w != nil {
			sh.ride(index.Short).await(ref, w.Next)
		}
	}
	s.resume()
}

// catchUp serves the watches that are behind until ctx ends.
func (sh *shard) catchUp(ctx context.Context) {
	for ctx.Err() == nil {
		idle := never // It stays so in a hub that is wrecked.
		sh.step(func() (next errand, done bool) {
			if ctx.Err() == nil {
				next, idle = sh.catchUpStep(time.Now())
			}
			return next, idle > 0
		})
		if idle > 0 {
			sh.work.Wait(ctx, idle)
		}
	}
}

// never is how long a catch-up loop with nothing to do waits.
const never = time.Hour

// catchUpStep does one step. If there is none to do, it says how long that may last.
func (sh *shard) catchUpStep(now time.Time) (_ errand, idle time.Duration) {
	if sh.store == nil || sh.storeFailed {
		return nil, never
	}
	for len(sh.unplaced) > 0 {
		if !sh.spend() {
			return nil, 0
		}
		if ref := sh.unplaced.pop(); sh.in(index.Aside, ref) != nil {
			sh.place(ref)
		}
	}
	// The rides and the lookups take turns, so none keeps another waiting.
	idle = never
	for range len(sh.rides) + 1 {
		sh.turn = (sh.turn + 1) % (len(sh.rides) + 1)
		if sh.turn == len(sh.rides) {
			if len(sh.lookups) > 0 {
				return sh.lookUp(), 0
			}
			continue
		}
		next, wait := sh.drive(sh.rides[sh.turn], now)
		if wait == 0 {
			return next, 0
		}
		idle = min(idle, wait)
	}
	return nil, idle
}

// lookUp asks the store about the keys of some watches. One whose key is as it was has
// missed nothing, and needs no history: not even if that has been compacted. A key that
// is absent proves nothing, as it may have come and gone.
func (sh *shard) lookUp() errand {
	var (
		asked []index.Ref
		keys  [][]byte
	)
	for len(sh.lookups) > 0 && len(asked) < lookupBatch && sh.spend() {
		ref := sh.lookups.pop()
		switch w := sh.in(index.Aside, ref); {
		case w == nil:
		case sh.index.Key(ref) == nil || w.Next < sh.unbrokenFrom:
			sh.needsHistory(ref, w)
		default:
			asked, keys = append(asked, ref), append(keys, bytes.Clone(sh.index.Key(ref)))
		}
	}
	if len(asked) == 0 {
		return nil
	}
	store, rev := sh.store, sh.head
	return func() func() {
		puts, err := store.LastPuts(keys, rev)
		return func() {
			if err != nil || sh.store != store {
				sh.lookups = append(sh.lookups, asked...)
				sh.noteFailure(store, err)
				return
			}
			for i, ref := range asked {
				switch w := sh.in(index.Aside, ref); {
				case w == nil || !bytes.Equal(sh.index.Key(ref), keys[i]):
				case puts[i] != 0 && puts[i] < w.Next && w.Next >= sh.unbrokenFrom:
					sh.setAside(ref, rev+1)
					sh.place(ref)
				default:
					sh.needsHistory(ref, w)
				}
			}
		}
	}
}

// needsHistory books a ride for a watch, or cancels it if its history is gone.
func (sh *shard) needsHistory(ref index.Ref, w *index.Watch) {
	if w.Next < sh.compacted {
		sh.streamOf(w).retire(ref, wire.Compacted(sh.compacted, ""), reasonCompacted)
	} else {
		sh.book(sh.laneFor(w), ref)
	}
}
