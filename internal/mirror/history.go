package mirror

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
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
	// done belongs to whoever receives.
	done bool
	// rev and sub are the place of the last row, and belong to whoever writes.
	rev, sub int64
}

// A piece is some events of a slice, in order.
type piece struct {
	slice  *slice
	events []*mvccpb.Event
	weight int64
}

// copyHistory writes the rows of the revisions from etcd's compaction to at's. etcd before 3.5.16
// drops the deletes of the revision at which it compacts, so unless an event is certain to come,
// silence means that there is none.
func (s *seeder) copyHistory(ctx context.Context, at head, certain bool) error {
	width := int64(sliceRevisions)
	if s.oneWatch {
		width = at.rev
	}
	for first := max(firstWrite, at.compacted); first <= at.rev; {
		var together []*slice
		for room := min(maxSlices, max(minSlices, maxOffers/(at.rev-first+1))); room > 0 && first <= at.rev; room, first = room-1, first+width {
			together = append(together, &slice{first: first, last: min(at.rev, first+width-1), compacted: first == at.compacted})
		}
		if err := s.copySlices(ctx, together, certain); err != nil {
			return err
		}
		s.report(zap.Int64("revision", min(first, at.rev)), zap.Int64("target", at.rev))
	}
	return nil
}

// mergesWatches reports whether the upstream is grpc-proxy, which merges watches on the same range
// even while they are behind, and so loses their events. It gives itself away by ignoring a chosen ID.
func (s *seeder) mergesWatches(ctx context.Context) (bool, error) {
	const chosen = 7
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewWatchClient(s.link.Own()).Watch(ctx)
	if err != nil {
		return false, err
	}
	create := &pb.WatchCreateRequest{Key: []byte(keyspace.Lowest), WatchId: chosen}
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}) // Recv has the reason.
	resp, err := stream.Recv()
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
	// If a pass falls among the creates, it is then over the newest and shortest part. Where Send
	// fails, Recv has the reason.
	key, end := keyspace.Prefix("")
	for _, sl := range slices.Backward(all) {
		create := &pb.WatchCreateRequest{Key: key, RangeEnd: end, StartRevision: sl.first, Fragment: s.fragment}
		_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	}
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
		if sl.done = reached > sl.last || reached == sl.last && !resp.Fragment; sl.done {
			left--
			_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: resp.WatchId}}})
		}
		if err := take(piece{sl, resp.Events, weigh(resp)}); err != nil {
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
		case rev > sl.last && sl.rev == sl.last:
			return nil
		case rev == sl.rev:
			sl.sub++
		case rev == sl.rev+1 && sl.rev != 0, sl.rev == 0 && (rev == sl.first || sl.compacted && rev == sl.first+1):
			sl.rev, sl.sub = rev, 0
		default:
			return fmt.Errorf("%w: revision %d came where %d was due; a proxy with a namespace leaves such gaps, and cannot be an upstream",
				errDiverged, rev, max(sl.first, sl.rev+1))
		}
		if rev > sl.last {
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
