package mirror

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/semaphore"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// A feed reads this far ahead of the store. etcd queues only 128 revisions for a
	// watcher. Past that it serves it from history, where any compaction cancels it, so
	// under heavy writes the store could not afford to pause for one commit.
	aheadBytes     = 32 << 20
	aheadResponses = 16 << 10
	// eventOverhead is about what an event takes in memory beside its key and value.
	eventOverhead = 256
)

// errOvertaken marks a revision that etcd compacted before the mirror read it.
var errOvertaken = errors.New("etcd has compacted revisions that the mirror lacks")

// A feed is the one watch on etcd. It uses the raw stub, because clientv3 would
// hide a reconnect, and with it a change of history.
type feed struct {
	link *upstream.Link
	// from is the first revision that next returns. It may be raised.
	from int64
	// stream is set before the first response is received.
	stream pb.Watch_WatchClient

	ctx     context.Context
	cancel  context.CancelFunc
	reading contain.Group
	// ahead holds what has been read, within room. failure is set before it is closed.
	ahead   chan *pb.WatchResponse
	room    *semaphore.Weighted
	failure error

	// pending holds events that were received and not yet returned.
	pending []*mvccpb.Event
	// received counts responses, which tells a large revision from a dead watch.
	received atomic.Int64
}

// openFeed watches a prefix from a revision until ctx ends or the feed is
// closed. Fragments are a last resort: etcd's time to make one is quadratic in its events,
// which is minutes for the revoke of a lease with 100,000 keys.
func openFeed(ctx context.Context, link *upstream.Link, prefix string, from int64, fragment bool) (*feed, error) {
	f := &feed{link: link, from: from, ahead: make(chan *pb.WatchResponse, aheadResponses), room: semaphore.NewWeighted(aheadBytes)}
	f.ctx, f.cancel = context.WithCancel(ctx)
	key, end := keyspace.Prefix(prefix)
	create := &pb.WatchCreateRequest{Key: key, RangeEnd: end, StartRevision: from, Fragment: fragment}
	f.reading.Go(func() {
		defer close(f.ahead)
		f.failure = contain.Do(func() error { return f.readAhead(create) })
	})
	if _, err := f.receive(); err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

func (f *feed) close() {
	f.cancel()
	f.reading.Wait()
}

func (f *feed) readAhead(create *pb.WatchCreateRequest) error {
	stream, err := pb.NewWatchClient(f.link.Own()).Watch(f.ctx)
	if err != nil {
		return err
	}
	f.stream = stream
	// If Send fails, Recv has the reason.
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}})
	for {
		resp, err := stream.Recv()
		if err != nil {
			return err
		}
		if err := f.room.Acquire(f.ctx, weigh(resp)); err != nil {
			return err
		}
		select {
		case f.ahead <- resp:
		case <-f.ctx.Done():
			return f.ctx.Err()
		}
	}
}

var progressRequest = &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}

// requestProgress is for one goroutine. If it fails, so does next.
func (f *feed) requestProgress() { _ = f.stream.Send(progressRequest) }

// isProgress reports whether a response is the answer to a progress request.
func isProgress(resp *pb.WatchResponse) bool {
	return resp.WatchId == clientv3.InvalidWatchID && !resp.Created && !resp.Canceled && len(resp.Events) == 0
}

// weigh is a response's share of the room to read ahead. The largest still fits alone.
func weigh(resp *pb.WatchResponse) int64 {
	size := 0
	for _, ev := range resp.Events {
		size += eventOverhead + len(ev.GetKv().GetKey()) + len(ev.GetKv().GetValue())
	}
	return int64(min(size, aheadBytes))
}

func (f *feed) receive() (*pb.WatchResponse, error) {
	resp, open := <-f.ahead
	if !open {
		return nil, f.failure
	}
	if err := f.ctx.Err(); err != nil {
		return nil, err
	}
	f.room.Release(weigh(resp))
	f.received.Add(1)
	if resp.Canceled || resp.CompactRevision != 0 {
		return nil, cancellation(f.link, resp)
	}
	f.pending = append(f.pending, resp.Events...)
	return resp, nil
}

// cancellation is the error for a response that ends one of the mirror's watches.
func cancellation(link *upstream.Link, resp *pb.WatchResponse) error {
	if resp.CompactRevision != 0 {
		return errOvertaken
	}
	return link.Explain(fmt.Errorf("etcd cancelled the mirror's watch: %s", resp.CancelReason))
}

// next returns one whole revision. If that has no events, it is etcd's word that there have been
// none since the last, up to rev.
func (f *feed) next() (rev int64, _ []*mvccpb.Event, _ error) {
	for {
		rev, events, err := f.revision()
		if err != nil || len(events) == 0 || rev >= f.from {
			return rev, events, err
		}
	}
}

func (f *feed) revision() (int64, []*mvccpb.Event, error) {
	for fragment := false; fragment || len(f.pending) == 0; {
		resp, err := f.receive()
		if err != nil {
			return 0, nil, err
		}
		if isProgress(resp) && !fragment {
			return resp.Header.GetRevision(), nil, nil
		}
		fragment = resp.Fragment
	}
	n := 1
	for n < len(f.pending) && f.pending[n].GetKv().GetModRevision() == f.pending[0].GetKv().GetModRevision() {
		n++
	}
	events := f.pending[:n]
	if f.pending = f.pending[n:]; len(f.pending) == 0 {
		f.pending = nil
	}
	if events[0].GetKv().GetModRevision() <= 0 {
		return 0, nil, errors.New("etcd sent an event without a revision")
	}
	return events[0].Kv.ModRevision, events, nil
}

// A head is where the cluster was at some instant during a call to readHead.
type head struct {
	cluster        uint64
	rev, compacted int64
	term           uint64
}

// readHead makes a linearizable read at known, the last compaction that the
// caller knows of, so that one read also tells whether there has been another.
func readHead(ctx context.Context, link *upstream.Link, prefix string, known int64) (head, error) {
	kv := pb.NewKVClient(link.Own())
	first, _ := keyspace.Prefix(prefix)
	readAt := func(rev int64) (*pb.ResponseHeader, error) {
		resp, err := kv.Range(ctx, &pb.RangeRequest{Key: first, CountOnly: true, Revision: rev})
		return resp.GetHeader(), link.Explain(err)
	}
	header, err := readAt(max(known, 1))
	if err == nil {
		return head{header.GetClusterId(), header.GetRevision(), known, header.GetRaftTerm()}, nil
	}
	compacted := upstream.Is(err, rpctypes.ErrGRPCCompacted)
	if !compacted && !upstream.Is(err, rpctypes.ErrGRPCFutureRev) {
		return head{}, err
	}
	if header, err = readAt(0); err != nil {
		return head{}, err
	}
	h := head{header.GetClusterId(), header.GetRevision(), known, header.GetRaftTerm()}
	// Only a watch is told the compacted revision, and etcd is to hold just one.
	for low, high := max(known, 1)+1, h.rev; compacted; {
		if low >= high {
			h.compacted = high
			break
		}
		mid := low + (high-low)/2
		switch _, err := readAt(mid); {
		case err == nil:
			high = mid
		case upstream.Is(err, rpctypes.ErrGRPCCompacted):
			low = mid + 1
		default:
			return head{}, err
		}
	}
	return h, nil
}
