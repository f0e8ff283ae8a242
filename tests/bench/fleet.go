package main

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// createBatch is how many creates a stream may have unanswered.
	createBatch = 100
	// maxCreating is how many streams may be opening or creating at once.
	maxCreating = 100
	// linger gives an event that should not exist the time to arrive.
	linger = 100 * time.Millisecond
	// progressRetry is needed because etcd ignores a progress request while any
	// watch of the stream is behind.
	progressRetry = 200 * time.Millisecond
)

// A shape says how watches are spread over streams, and streams over connections.
type shape struct{ watches, streams, connections int }

// A fleet is a set of verified watches on the trial's peer. Watch i is on stream
// i % len(streams), where the server's own numbering calls it i / len(streams).
type fleet struct {
	*verifier
	trial *trial
	// startRevision is for watches yet to be created; zero means from now.
	startRevision int64
	// mayBeCompacted makes a watch that is cancelled as compacted count in
	// compacted. Otherwise it stops the trial.
	mayBeCompacted bool
	compacted      atomic.Int64

	streams   []*stream
	ctx       context.Context
	cancel    context.CancelFunc
	receivers sync.WaitGroup
}

type stream struct {
	client pb.WatchClient
	// rpc is nil until the first create.
	rpc pb.Watch_WatchClient
	// requested counts the creates sent.
	requested int
	// answers gets one token for each create that is answered.
	answers chan struct{}
	// synced says that a progress request has been answered.
	synced atomic.Bool
}

// newFleet prepares watches on l's topics, and connects nothing yet.
func (t *trial) newFleet(l *ledger, s shape) *fleet {
	clients := make([]pb.WatchClient, min(s.connections, s.streams, s.watches))
	for i := range clients {
		clients[i] = pb.NewWatchClient(t.dial(t.addr, as(t.logins.tenant)))
	}
	return t.newFleetOn(clients, l, s.watches, s.streams)
}

// newFleetOn is newFleet on given connections.
func (t *trial) newFleetOn(clients []pb.WatchClient, l *ledger, watches, streams int) *fleet {
	f := &fleet{verifier: newVerifier(l, watches), trial: t}
	for i := range min(streams, watches) {
		f.streams = append(f.streams, &stream{client: clients[i%len(clients)], answers: make(chan struct{}, createBatch)})
	}
	f.ctx, f.cancel = context.WithCancel(t.ctx)
	t.Cleanup(f.close)
	return f
}

// close ends the streams, and condemns the trial if a watch skipped an event.
func (f *fleet) close() {
	_ = sleep(f.ctx, linger)
	f.cancel()
	f.receivers.Wait()
	if err := f.findGap(); err != nil {
		f.trial.condemn(err)
	}
}

// create creates all watches, and returns when each has been answered.
func (f *fleet) create(ctx context.Context) error { return f.grow(ctx, len(f.cursors)) }

// grow is create for the first n watches.
func (f *fleet) grow(ctx context.Context, n int) error {
	return inParallel(ctx, min(n, len(f.streams)), maxCreating, func(ctx context.Context, i int) error {
		s := f.streams[i]
		if s.rpc == nil {
			rpc, err := s.client.Watch(f.ctx)
			if err != nil {
				return fmt.Errorf("opening a watch stream: %w", err)
			}
			s.rpc = rpc
			f.receivers.Go(func() { f.receive(i) })
		}
		share := (n - i + len(f.streams) - 1) / len(f.streams)
		for s.requested < share {
			if err := f.request(ctx, i, min(createBatch, share-s.requested)); err != nil {
				return err
			}
		}
		return nil
	})
}

// requested returns how many creates were sent. A peer that was stopped at a cap
// may have paid for those it had yet to answer, so its costs are divided by this.
func (f *fleet) requested() int {
	n := 0
	for _, s := range f.streams {
		n += s.requested
	}
	return n
}

func (f *fleet) request(ctx context.Context, index, count int) error {
	s := f.streams[index]
	for range count {
		watch := s.requested*len(f.streams) + index
		s.requested++
		if s.rpc.Send(createRequest(f.ledger.workload, watch, cmp.Or(f.startOf(watch), f.startRevision))) != nil {
			// Only the receiver learns why, and it stops the trial.
			<-ctx.Done()
			return ctx.Err()
		}
	}
	for range count {
		select {
		case <-s.answers:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func createRequest(w workload, watch int, startRevision int64) *pb.WatchRequest {
	key, end := w.rangeOf(w.topicOf(watch))
	create := &pb.WatchCreateRequest{Key: key, RangeEnd: end, StartRevision: startRevision}
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}
}

func (f *fleet) receive(index int) {
	s := f.streams[index]
	var resp pb.WatchResponse
	for {
		if err := s.rpc.RecvMsg(&resp); err != nil {
			if f.ctx.Err() == nil {
				f.trial.stop(fmt.Errorf("a watch stream ended: %w", err))
			}
			return
		}
		switch {
		case resp.Canceled && resp.CompactRevision != 0 && f.mayBeCompacted:
			f.compacted.Add(1)
		case resp.Canceled:
			f.trial.stop(fmt.Errorf("a watch was cancelled: reason %q, compact revision %d", resp.CancelReason, resp.CompactRevision))
			return
		case resp.Created:
			f.trial.advance(1)
			select {
			case s.answers <- struct{}{}:
			default:
				f.trial.condemn(fmt.Errorf("stream %d: more creates were answered than sent", index))
			}
		case resp.WatchId == clientv3.InvalidWatchID:
			s.synced.Store(true)
		}
		if len(resp.Events) > 0 {
			if err := f.accept(int(resp.WatchId)*len(f.streams)+index, resp.Events); err != nil {
				f.trial.condemn(err)
				return
			}
			f.trial.advance(len(resp.Events))
		}
	}
}

// sync waits until the server says that no watch is behind, not even one that
// has no events coming. grpc-proxy never says so.
func (f *fleet) sync(ctx context.Context) error {
	request := &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
	return inParallel(ctx, len(f.streams), maxCreating, func(ctx context.Context, i int) error {
		s := f.streams[i]
		var asked time.Time
		return until(ctx, 5*pollInterval, func() bool {
			if !s.synced.Load() && time.Since(asked) > progressRetry {
				asked = time.Now()
				// The receiver reports a broken stream.
				_ = s.rpc.Send(request)
			}
			return s.synced.Load()
		})
	})
}

// catchUp creates the watches, and waits until they have all that they missed.
func (f *fleet) catchUp(ctx context.Context) error { return inOrder(ctx, f.create, f.drain, f.sync) }

// deliver is a phase of paced puts on the first topics, which lasts until all
// their events are in. It also returns the number of those events.
func (f *fleet) deliver(name string, puts, rate, topics int) (c cost, events float64) {
	w, before := f.trial.newWriter(f.ledger), f.accepted.Load()
	c = f.trial.phase(name, func(ctx context.Context) error {
		if err := w.pace(ctx, puts, rate, topics); err != nil {
			return err
		}
		return f.drain(ctx)
	})
	return c, float64(f.accepted.Load() - before)
}
