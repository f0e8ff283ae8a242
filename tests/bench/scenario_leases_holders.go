package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

const (
	streamsPerConnection = 10
	maxGranting          = 200
)

// holders renew leases on a fixed schedule, however slow the replies are. Lease
// i is on stream i % len(streams), and is due i/len(ids) of the way through each
// period.
type holders struct {
	leaseLoad
	trial *trial
	began time.Time
	// ids is 0 for a lease that is not granted yet.
	ids     []atomic.Int64
	holding []*holderStream
}

type holderStream struct {
	client pb.LeaseClient

	mu sync.Mutex
	// waiting has, for each lease, when its unanswered requests were due.
	waiting map[int64][]time.Time
	times   []time.Duration
	lost    map[int64]bool
}

func (t *trial) startHolders(load leaseLoad) *holders {
	h := &holders{leaseLoad: load, trial: t, began: time.Now(), ids: make([]atomic.Int64, load.leases)}
	var client pb.LeaseClient
	for i := range load.streams {
		if i%streamsPerConnection == 0 {
			client = pb.NewLeaseClient(t.dial(t.addr))
		}
		h.holding = append(h.holding, &holderStream{client: client, waiting: map[int64][]time.Time{}, lost: map[int64]bool{}})
	}

	ctx, cancel := context.WithCancel(t.ctx)
	var running sync.WaitGroup
	t.Cleanup(func() { cancel(); running.Wait() })
	for i, s := range h.holding {
		running.Go(func() {
			rpc, err := s.client.LeaseKeepAlive(ctx)
			if err == nil {
				running.Go(func() { h.send(ctx, i, rpc) })
				err = h.receive(s, rpc)
			}
			if ctx.Err() == nil {
				t.stop(fmt.Errorf("a keep-alive stream: %w", err))
			}
		})
	}
	return h
}

func (h *holders) grant(ctx context.Context) error {
	return inParallel(ctx, len(h.ids), maxGranting, func(ctx context.Context, i int) error {
		resp, err := h.holding[i%h.streams].client.LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: int64(h.ttl / time.Second)})
		h.ids[i].Store(resp.GetID())
		return err
	})
}

func (h *holders) send(ctx context.Context, stream int, rpc pb.Lease_LeaseKeepAliveClient) {
	s := h.holding[stream]
	for round := h.began; ctx.Err() == nil; round = round.Add(h.period) {
		for i := stream; i < len(h.ids); i += h.streams {
			due := round.Add(h.period * time.Duration(i) / time.Duration(len(h.ids)))
			if sleep(ctx, time.Until(due)) != nil {
				return
			}
			id := h.ids[i].Load()
			if id == 0 {
				continue
			}
			s.mu.Lock()
			s.waiting[id] = append(s.waiting[id], due)
			s.mu.Unlock()
			if rpc.Send(&pb.LeaseKeepAliveRequest{ID: id}) != nil {
				return // Recv reports what went wrong.
			}
		}
	}
}

// receive matches replies by ID, since grpc-proxy keeps neither order nor count.
func (h *holders) receive(s *holderStream, rpc pb.Lease_LeaseKeepAliveClient) error {
	for {
		resp, err := rpc.Recv()
		if err != nil {
			return err
		}
		s.mu.Lock()
		dues := s.waiting[resp.ID]
		if len(dues) > 0 {
			s.times, s.waiting[resp.ID] = append(s.times, time.Since(dues[0])), dues[1:]
			h.trial.advance(1)
		}
		if resp.TTL <= 0 {
			s.lost[resp.ID] = true
		}
		s.mu.Unlock()
		if len(dues) == 0 && h.trial.peer != grpcProxy {
			h.trial.condemn(fmt.Errorf("lease %x got a reply that was not asked for", resp.ID))
		}
	}
}

func (h *holders) each(f func(*holderStream)) {
	for _, s := range h.holding {
		s.mu.Lock()
		f(s)
		s.mu.Unlock()
	}
}

func (h *holders) startTiming() { h.each(func(s *holderStream) { s.times = nil }) }

// replyTimes is sorted. A request that still has no reply counts with its wait
// so far, so that a peer gains nothing by not answering.
func (h *holders) replyTimes() (times []time.Duration) {
	h.each(func(s *holderStream) {
		times = append(times, s.times...)
		for _, dues := range s.waiting {
			for _, due := range dues {
				times = append(times, time.Since(due))
			}
		}
	})
	slices.Sort(times)
	return times
}

// toldLost counts the leases for which a reply said that they are gone.
func (h *holders) toldLost() (n int) {
	h.each(func(s *holderStream) { n += len(s.lost) })
	return n
}
