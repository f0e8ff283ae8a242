package faults

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// An event is all that a watcher is told of one change.
type event struct {
	Rev  int64
	Text string
}

func eventOf(ev *mvccpb.Event) event {
	kv := ev.Kv
	return event{kv.ModRevision, fmt.Sprintf("%s %s created=%d version=%d %.8x", ev.Type, kv.Key, kv.CreateRevision, kv.Version, sha256.Sum256(kv.Value))}
}

// history is etcd's own account of prefix, from a revision to a last put that
// it makes itself.
func history(t *testing.T, etcd *clientv3.Client, from int64) []event {
	t.Helper()
	var end int64
	rig.Eventually(t, "etcd to take a write", func() bool {
		resp, err := etcd.Put(rig.Bounded(t), prefix+"end", "")
		if err == nil {
			end = resp.Header.Revision
		}
		return err == nil
	})
	ctx, cancel := context.WithCancel(rig.Bounded(t))
	defer cancel()
	var events []event
	for resp := range etcd.Watch(ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(from)) {
		require.NoError(t, resp.Err())
		for _, ev := range resp.Events {
			if events = append(events, eventOf(ev)); ev.Kv.ModRevision == end {
				return events
			}
		}
	}
	require.FailNow(t, "etcd did not replay its history")
	return nil
}

func createRequest(create *pb.WatchCreateRequest) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}
}

func wholePrefix(from int64) *pb.WatchCreateRequest {
	return &pb.WatchCreateRequest{Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)), StartRevision: from}
}

func openStream(ctx context.Context, t *testing.T, conn *grpc.ClientConn) pb.Watch_WatchClient {
	t.Helper()
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	require.NoError(t, err)
	return stream
}

// ask sends a create on a stream that has no events coming, and returns the reply.
func ask(stream pb.Watch_WatchClient, create *pb.WatchCreateRequest) (*pb.WatchResponse, error) {
	_ = stream.Send(createRequest(create)) // Recv has the reason.
	return stream.Recv()
}

// A follower is one watch on a raw stream, which hides no reconnect.
type follower struct {
	t      *testing.T
	stream pb.Watch_WatchClient
	// from is the first revision that it is owed.
	from int64

	mu    sync.Mutex
	state seen
}

// seen is what a follower has been told so far.
type seen struct {
	events []event
	// progress is the revision of the last response, if that was a notification.
	progress int64
	cancel   *pb.WatchResponse
	err      error
}

// follow watches prefix from now, on a connection of its own.
func follow(t *testing.T, addr string) *follower {
	t.Helper()
	return open(t.Context(), t, rig.Conn(t, addr), wholePrefix(0)).read()
}

// open creates a watch, and reads nothing after the acknowledgement until read.
func open(ctx context.Context, t *testing.T, conn *grpc.ClientConn, create *pb.WatchCreateRequest) *follower {
	t.Helper()
	f := &follower{t: t, stream: openStream(ctx, t, conn), from: create.StartRevision}
	resp, err := ask(f.stream, create)
	require.NoError(t, err)
	require.True(t, resp.Created && !resp.Canceled, "the watch was refused: %v", resp)
	if f.from == 0 {
		f.from = resp.Header.Revision + 1
	}
	return f
}

func (f *follower) read() *follower {
	go func() {
		for f.record(f.stream.Recv()) {
			continue
		}
	}()
	return f
}

func (f *follower) record(resp *pb.WatchResponse, err error) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch s := &f.state; {
	case err != nil:
		s.err = err
	case resp.Canceled:
		s.cancel = resp
	case resp.Created: // Another watch on the stream is told the cluster's revision, which is no progress.
	case len(resp.Events) == 0:
		s.progress = resp.Header.Revision
	default:
		s.progress = 0
		for _, ev := range resp.Events {
			s.events = append(s.events, eventOf(ev))
		}
	}
	return err == nil
}

func (f *follower) seen() seen {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.state
	s.events = slices.Clip(s.events)
	return s
}

func (s seen) rev() int64 {
	if len(s.events) == 0 {
		return 0
	}
	return s.events[len(s.events)-1].Rev
}

// until waits for cond, or for the end of the watch.
func (f *follower) until(what string, cond func(seen) bool) (s seen) {
	f.t.Helper()
	rig.Eventually(f.t, what, func() bool {
		s = f.seen()
		return s.err != nil || s.cancel != nil || cond(s)
	})
	return s
}

// reach waits for the events of a revision, on a watch that must stay open.
func (f *follower) reach(rev int64) seen {
	f.t.Helper()
	s := f.until(fmt.Sprintf("the watch to reach revision %d", rev), func(s seen) bool { return s.rev() >= rev })
	require.NoError(f.t, s.err)
	require.Nil(f.t, s.cancel)
	return s
}

// advance waits for ten more revisions.
func (f *follower) advance() {
	f.t.Helper()
	f.reach(max(f.from, f.seen().rev()) + 10)
}

// requireAll requires that the watch is open, and has had exactly etcd's events.
func (f *follower) requireAll(etcd *clientv3.Client) {
	f.t.Helper()
	f.requireEvents(history(f.t, etcd, f.from))
}

// requireEvents allows later revisions, as writes may be going on.
func (f *follower) requireEvents(want []event) {
	f.t.Helper()
	end := want[len(want)-1].Rev
	got := slices.DeleteFunc(slices.Clone(f.reach(end).events), func(e event) bool { return e.Rev > end })
	require.Equal(f.t, want, got)
}

// requireStartOf requires that what was seen is whole revisions that begin want.
func (s seen) requireStartOf(t *testing.T, want []event) {
	t.Helper()
	owed := slices.DeleteFunc(slices.Clone(want), func(e event) bool { return e.Rev > max(s.rev(), s.progress) })
	require.Equal(t, owed, append([]event{}, s.events...))
}

func (f *follower) end() seen {
	f.t.Helper()
	return f.until("the watch to end", func(seen) bool { return false })
}

// requireCompacted waits for the one cancel after which every client lists again.
func (f *follower) requireCompacted() seen {
	f.t.Helper()
	s := f.end()
	require.NoError(f.t, s.err)
	require.Positive(f.t, s.cancel.CompactRevision)
	return s
}

func (f *follower) requireUnavailable() seen {
	f.t.Helper()
	s := f.end()
	require.Equal(f.t, codes.Unavailable, status.Code(s.err), "error %v, cancel %v", s.err, s.cancel)
	return s
}
