package mirror

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// Without a snapshot, only a watch shows history. Ten times a second at most, etcd reads all that
// its slowest watch lacks, with its writers locked out, and then gives each watch that is behind
// just a thousand revisions of that. So one watch takes a hundred such passes over 100,000
// revisions. A hundred watches, each starting a thousand revisions after the last, take one.
const (
	sliceRevisions = 1000
	// In a pass etcd also offers each event to each watch, at about a fiftieth of the cost of reading
	// it. So fewer go together over a long history, where that would keep writers out for seconds more.
	minSlices, maxSlices = 8, 128
	maxOffers            = 16_000_000
	// tombstoneWait is how long to wait for deletes that etcd may not have kept.
	tombstoneWait = 2 * time.Second
)

// A slice is the revisions that one watch is to bring.
type slice struct {
	first, last int64
	// compacted says that etcd has compacted at first, and so may have nothing left of that.
	compacted bool
	// gaps says that some revisions have no events. A slice that is open then ends with its first
	// response, however far that reaches.
	gaps, open bool
	// done, began and an open slice's last belong to whoever receives. began is the revision of its
	// first event.
	done  bool
	began int64
	// rev and sub are the place of the last row, and belong to whoever writes.
	rev, sub int64
}

// A piece is some events of a slice, in order.
type piece struct {
	slice  *slice
	events []*mvccpb.Event
	// last is the slice's.
	last, weight int64
}

// copyHistory writes the rows of the revisions from etcd's compaction to at's. etcd before 3.5.16
// drops the deletes of the revision at which it compacts, so unless an event is certain to come,
// silence means that there is none.
//
// Under a prefix, a thousand revisions with events may be spread over any number. So the last slice
// of each round is open, and how far it gets is the width of the next round's.
func (s *seeder) copyHistory(ctx context.Context, at head, certain bool) error {
	width, gaps := int64(sliceRevisions), s.store.prefix != ""
	if s.oneWatch {
		width = at.rev
	}
	for first, round := max(firstWrite, at.compacted), 0; first <= at.rev; round++ {
		room := min(maxSlices, max(minSlices, maxOffers/(at.rev-first+1)))
		if gaps && round == 0 {
			room = 1
		}
		var together []*slice
		for ; room > 0 && first <= at.rev; room, first = room-1, first+width {
			together = append(together, &slice{first: first, last: min(at.rev, first+width-1), compacted: first == at.compacted, gaps: gaps})
		}
		last := together[len(together)-1]
		if gaps {
			last.open, last.last = true, at.rev
		}
		if err := s.copySlices(ctx, together, certain || gaps); err != nil {
			return err
		}
		if first = last.last + 1; gaps {
			width = max(sliceRevisions, last.last-last.began+1)
		}
		s.report(zap.Int64("revision", last.last), zap.Int64("target", at.rev))
	}
	return nil
}

// mergesWatches reports whether the upstream is grpc-proxy, which merges watches on the same range
// even while they are behind, and so loses their events. It gives itself away by ignoring a chosen ID.
func mergesWatches(ctx context.Context, link *upstream.Link, prefix string) (bool, error) {
	const chosen = 7
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewWatchClient(link.Own()).Watch(ctx)
	if err != nil {
		return false, err
	}
	first, _ := keyspace.Prefix(prefix)
	create := &pb.WatchCreateRequest{Key: first, WatchId: chosen}
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}) // Recv has the reason.
	resp, err := stream.Recv()
	if resp.GetCanceled() {
		return false, cancellation(link, resp)
	}
	return resp.GetWatchId() != chosen, err
}

// copySlices receives ahead of what it writes, so that each watch is cancelled before etcd's next pass.
func (s *seeder) copySlices(ctx context.Context, all []*slice, certain bool) error {
	group, ctx := errgroup.WithContext(ctx)
	pieces, room := make(chan piece, maxSlices), semaphore.NewWeighted(2*aheadBytes)
	group.Go(contain.Func(func() error {
		defer close(pieces)
		return s.receiveSlices(ctx, all, certain, func(p piece) error {
			if err := room.Acquire(ctx, p.weight); err != nil {
				return err
			}
			select {
			case pieces <- p:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	}))
	group.Go(contain.Func(func() error {
		for p := range pieces {
			if err := s.store.write(p.put); err != nil {
				return err
			}
			room.Release(p.weight)
		}
		return nil
	}))
	return group.Wait()
}

func (s *seeder) receiveSlices(ctx context.Context, all []*slice, certain bool, take func(piece) error) error {
	watching, stop := context.WithCancel(ctx)
	defer stop()
	stream, err := pb.NewWatchClient(s.link.Own()).Watch(watching)
	if err != nil {
		return err
	}
	var sending sync.Mutex
	send := func(req *pb.WatchRequest) {
		sending.Lock()
		defer sending.Unlock()
		_ = stream.Send(req) // Recv has the reason.
	}
	// If a pass falls among the creates, it is then over the newest and shortest part.
	key, end := keyspace.Prefix(s.store.prefix)
	for _, sl := range slices.Backward(all) {
		create := &pb.WatchCreateRequest{Key: key, RangeEnd: end, StartRevision: sl.first, Fragment: s.fragment}
		send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	}
	// With gaps, no event need come at a slice's end. Progress says that every watch has had all.
	var asking contain.Group
	defer func() { stop(); asking.Wait() }()
	asking.Go(func() {
		for all[0].gaps && wake.Sleep(watching, progressPace/4) {
			send(progressRequest)
		}
	})
	silence := contain.After(tombstoneWait, stop)
	silence.Stop()
	defer silence.Stop()

	byID := map[int64]*slice{}
	for left := len(all); left > 0; {
		resp, err := stream.Recv()
		if silence.Stop(); err != nil && watching.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			return err
		}
		// etcd holds a watch's events until it has acknowledged that, and lets progress pass.
		if isProgress(resp) && len(byID) == len(all) && resp.Header.GetRevision() >= all[len(all)-1].last {
			return nil
		}
		if resp.Created && len(byID) < len(all) {
			byID[resp.WatchId] = all[len(all)-1-len(byID)]
		}
		sl := byID[resp.WatchId]
		switch {
		case sl != nil && sl.done:
			continue
		case resp.Canceled || resp.CompactRevision != 0:
			return cancellation(s.link, resp)
		case resp.Created && !certain:
			silence.Reset(tombstoneWait)
		}
		if sl == nil || len(resp.Events) == 0 {
			continue
		}

		reached := resp.Events[len(resp.Events)-1].GetKv().GetModRevision()
		if sl.began = cmp.Or(sl.began, resp.Events[0].GetKv().GetModRevision()); sl.open && !resp.Fragment {
			sl.last = min(sl.last, reached)
		}
		if sl.done = reached > sl.last || reached == sl.last && !resp.Fragment; sl.done {
			left--
			send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: resp.WatchId}}})
		}
		if err := take(piece{sl, resp.Events, sl.last, weigh(resp)}); err != nil {
			return err
		}
	}
	return nil
}

// put writes the events that are the slice's own as rows.
func (p piece) put(tx backend.BatchTx) error {
	sl := p.slice
	for _, ev := range p.events {
		rev := ev.GetKv().GetModRevision()
		switch {
		case rev > p.last && (sl.rev == p.last || sl.gaps):
			return nil
		case rev == sl.rev:
			sl.sub++
		case sl.gaps && rev > sl.rev && rev >= sl.first,
			rev == sl.rev+1 && sl.rev != 0, sl.rev == 0 && (rev == sl.first || sl.compacted && rev == sl.first+1):
			sl.rev, sl.sub = rev, 0
		default:
			return errOutOfOrder(rev, max(sl.first, sl.rev+1))
		}
		if rev > p.last {
			return nil
		}
		at, kv := revKey(rev, sl.sub), ev.Kv
		if ev.Type == mvccpb.Event_DELETE {
			at, kv = append(at, 't'), &mvccpb.KeyValue{Key: kv.Key}
		}
		if err := putRow(tx, at, kv); err != nil {
			return err
		}
	}
	return nil
}
