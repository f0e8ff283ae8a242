package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A verifier checks that each watch is given exactly the puts on its topic.
//
// Every accepted event is a real put on the watch's topic, at a revision above
// the watch's last. So no event counts twice, and once the count of accepted
// events reaches the count that is due, none is missing. That takes two words a
// watch, which is what lets it follow ten million.
//
// It relies on a revision holding at most one put a topic, and on each watch
// starting before the first put on its topic, unless starts says otherwise.
type verifier struct {
	ledger *ledger
	// A cursor is touched only by the goroutine that reads its watch's stream.
	cursors  []cursor
	accepted atomic.Int64
	// starts is nil, or the first revision that each watch asks for. It is only
	// for watches that do not share a topic.
	starts []int64
}

// A cursor is how far one watch has come. No run nears 2³² revisions.
type cursor struct{ rev, events uint32 }

func newVerifier(l *ledger, watches int) *verifier {
	return &verifier{ledger: l, cursors: make([]cursor, watches)}
}

// spreadStarts gives each watch its own start among the revisions from first to
// last. They are random, but the same for every peer.
func (v *verifier) spreadStarts(first, last int64) {
	random := rand.New(rand.NewPCG(1, 1))
	v.starts = make([]int64, len(v.cursors))
	for i := range v.starts {
		v.starts[i] = first + random.Int64N(last-first+1)
	}
}

// startOf is zero for a watch that is due every put on its topic.
func (v *verifier) startOf(watch int) int64 {
	if v.starts == nil {
		return 0
	}
	return v.starts[watch]
}

// accept checks the events of one response.
func (v *verifier) accept(watch int, events []*mvccpb.Event) error {
	if watch < 0 || watch >= len(v.cursors) {
		return fmt.Errorf("events for watch %d, which was never created", watch)
	}
	c, topic, now := &v.cursors[watch], v.ledger.topicOf(watch), v.ledger.now()
	for _, event := range events {
		if event.Type != mvccpb.Event_PUT {
			return fmt.Errorf("watch %d: a %v event, though there were only puts", watch, event.Type)
		}
		p, err := v.ledger.check(topic, event.Kv)
		if err != nil {
			return fmt.Errorf("watch %d: %w", watch, err)
		}
		switch rev := event.Kv.ModRevision; {
		case rev < v.startOf(watch):
			return fmt.Errorf("watch %d: revision %d is before its start at %d", watch, rev, v.startOf(watch))
		case rev == int64(c.rev):
			return fmt.Errorf("watch %d: revision %d was repeated", watch, rev)
		case rev < int64(c.rev):
			return fmt.Errorf("watch %d: revision %d came out of order, after %d", watch, rev, c.rev)
		default:
			*c = cursor{uint32(rev), c.events + 1}
		}
		p.arrived.Store(now)
	}
	v.accepted.Add(int64(len(events)))
	return nil
}

// due returns how many events the puts so far should cause.
func (v *verifier) due() int64 {
	if v.ledger.shared {
		return int64(v.ledger.len()) * int64(len(v.cursors))
	}
	var n int64
	for seq := range v.ledger.len() {
		p := &v.ledger.puts[seq]
		// A put that is still on its way will come after every start.
		topic, rev := int(p.topic.Load()), p.rev.Load()
		if topic < len(v.cursors) && (rev == 0 || rev >= v.startOf(topic)) {
			n++
		}
	}
	return n
}

// drain waits for the events of all puts so far.
func (v *verifier) drain(ctx context.Context) error {
	due := v.due()
	return until(ctx, pollInterval, func() bool { return v.accepted.Load() >= due })
}

// findGap tells a watch that skipped an event from one that is merely behind.
// It must not run beside accept.
func (v *verifier) findGap() error {
	if v.accepted.Load() == v.due() {
		return nil
	}
	revisions := map[int][]int64{}
	for seq := range v.ledger.len() {
		p := &v.ledger.puts[seq]
		if topic, rev := int(p.topic.Load()), p.rev.Load(); rev != 0 {
			revisions[topic] = append(revisions[topic], rev)
		}
	}
	for _, revs := range revisions {
		slices.Sort(revs)
	}
	for watch, c := range v.cursors {
		if c.events == 0 {
			continue
		}
		revs := revisions[v.ledger.topicOf(watch)]
		unwanted, _ := slices.BinarySearch(revs, v.startOf(watch))
		earlier, _ := slices.BinarySearch(revs, int64(c.rev))
		if missing := earlier - unwanted + 1 - int(c.events); missing > 0 {
			return fmt.Errorf("watch %d: dropped %d of the events before revision %d", watch, missing, c.rev)
		}
	}
	return nil
}
