package main

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	stalledAdded   = measure{Name: "anonymous memory added", Unit: inBytes, Grows: true, Target: upTo(64 << 20)}
	stalledTotal   = measure{Name: "anonymous memory over idle", Unit: inBytes, Grows: true}
	stalledDelay   = measure{Name: "healthy watcher's p50, added", Unit: inSeconds, Target: upTo(1e-3)}
	stalledP99     = measure{Name: "healthy watcher's p99", Unit: inSeconds}
	stalledControl = measure{Name: "the same before the stall", Unit: inSeconds}
)

var stalledScenario = scenario{
	name:     "stalled",
	about:    "a stream never reads while 500 MB go by, beside a healthy watcher of the same prefix",
	peers:    usualPeers,
	measures: []measure{stalledAdded, stalledTotal, stalledDelay, stalledP99, stalledControl},
	run:      runStalled,
}

// runStalled first runs a fifth of the load without the stalled stream. What
// the stream adds is counted from that control.
func runStalled(t *trial) {
	const valueSize = 100_000
	idle := t.serve(rig.ProxyOptions{})
	controlPuts, puts := t.size(1000), t.size(5000)
	l := newLedger(workload{prefixes: true, shared: true, valueSize: valueSize}, controlPuts+puts)
	healthy, w := t.newFleet(l, shape{watches: 1, streams: 1, connections: 1}), t.newWriter(l)
	load := func(n int) func(context.Context) error {
		return func(ctx context.Context) error {
			if err := w.flood(ctx, n, 1, 1); err != nil {
				return err
			}
			return healthy.drain(ctx)
		}
	}

	control := t.phase("control", func(ctx context.Context) error { return inOrder(ctx, healthy.create, load(controlPuts)) })
	controlP50 := l.latency(0, 0.5)
	t.record(stalledControl, l.latency(0, 0.99))

	client := pb.NewWatchClient(t.dial(t.addr))
	stall := func(ctx context.Context) error { return openAndAbandon(ctx, client, l.workload) }
	c := t.phase("stall", func(ctx context.Context) error { return inOrder(ctx, stall, load(puts)) })
	t.record(stalledAdded, c.peakAnon-control.peakAnon)
	t.record(stalledTotal, c.peakAnon-idle.anon)
	t.record(stalledDelay, l.latency(controlPuts, 0.5)-controlP50)
	t.record(stalledP99, l.latency(controlPuts, 0.99))
}

// openAndAbandon creates a watch whose stream stays open, unread, until ctx ends.
func openAndAbandon(ctx context.Context, client pb.WatchClient, w workload) error {
	_, err := openWatch(ctx, client, createRequest(w, 0, 0).GetCreateRequest())
	return err
}

// openWatch creates one watch on a stream of its own, which lasts until ctx ends.
func openWatch(ctx context.Context, client pb.WatchClient, create *pb.WatchCreateRequest) (pb.Watch_WatchClient, error) {
	rpc, err := client.Watch(ctx)
	if err != nil {
		return nil, err
	}
	if err := rpc.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}); err != nil {
		return nil, err
	}
	resp, err := rpc.Recv()
	if err != nil {
		return nil, err
	}
	if !resp.Created || resp.Canceled {
		return nil, fmt.Errorf("a watch was refused: %q", resp.CancelReason)
	}
	return rpc, nil
}
