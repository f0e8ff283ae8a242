package mirror

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// errOvertaken marks a revision that etcd compacted before the mirror read it.
var errOvertaken = errors.New("etcd has compacted revisions that the mirror lacks")

// A feed is the one watch on etcd. It uses the raw stub, because clientv3 would
// hide a reconnect, and with it a change of history.
type feed struct {
	stream pb.Watch_WatchClient
	link   *upstream.Link
	// pending holds events that were received and not yet returned.
	pending []*mvccpb.Event
	// received counts responses, which tells a large revision from a dead watch.
	received atomic.Int64
}

// openFeed watches the whole keyspace from a revision until ctx ends. Fragments
// are a last resort: etcd's time to make one is quadratic in its events, which
// is minutes for the revoke of a lease with 100,000 keys.
func openFeed(ctx context.Context, link *upstream.Link, from int64, fragment bool) (*feed, error) {
	stream, err := pb.NewWatchClient(link.Own()).Watch(ctx)
	if err != nil {
		return nil, err
	}
	key, end := keyspace.Prefix("")
	// If Send fails, Recv has the reason.
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{Key: key, RangeEnd: end, StartRevision: from, Fragment: fragment},
	}})
	f := &feed{stream: stream, link: link}
	_, err = f.receive()
	return f, err
}

func (f *feed) receive() (*pb.WatchResponse, error) {
	resp, err := f.stream.Recv()
	if err != nil {
		return nil, err
	}
	f.received.Add(1)
	if resp.CompactRevision != 0 {
		return nil, errOvertaken
	}
	if resp.Canceled {
		return nil, f.link.Explain(fmt.Errorf("etcd cancelled the mirror's watch: %s", resp.CancelReason))
	}
	f.pending = append(f.pending, resp.Events...)
	return resp, nil
}

// next returns the events of one whole revision.
func (f *feed) next() ([]*mvccpb.Event, error) {
	for fragment := false; fragment || len(f.pending) == 0; {
		resp, err := f.receive()
		if err != nil {
			return nil, err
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
		return nil, errors.New("etcd sent an event without a revision")
	}
	return events, nil
}

// A head is where the cluster was at some instant during a call to readHead.
type head struct {
	cluster        uint64
	rev, compacted int64
}

// readHead makes a linearizable read at known, the last compaction that the
// caller knows of, so that one read also tells whether there has been another.
func readHead(ctx context.Context, link *upstream.Link, known int64) (head, error) {
	kv := pb.NewKVClient(link.Own())
	readAt := func(rev int64) (*pb.ResponseHeader, error) {
		resp, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte(keyspace.Lowest), CountOnly: true, Revision: rev})
		return resp.GetHeader(), link.Explain(err)
	}
	header, err := readAt(max(known, 1))
	if err == nil {
		return head{header.GetClusterId(), header.GetRevision(), known}, nil
	}
	compacted := upstream.Is(err, rpctypes.ErrGRPCCompacted)
	if !compacted && !upstream.Is(err, rpctypes.ErrGRPCFutureRev) {
		return head{}, err
	}
	if header, err = readAt(0); err != nil {
		return head{}, err
	}
	h := head{header.GetClusterId(), header.GetRevision(), known}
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
