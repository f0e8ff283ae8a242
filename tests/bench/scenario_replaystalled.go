package main

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	replayCPU     = measure{Name: "CPU to replay", Unit: inSeconds, Grows: true, Target: atMost(0.15, etcd)}
	replayTime    = measure{Name: "time to replay", Unit: inSeconds, Grows: true}
	replayStalled = measure{Name: "watches that are held up", Unit: asCount}
)

var replayStalledScenario = scenario{
	name:     "replay-stalled",
	about:    "one watch replays 30,000 revisions of a prefix, beside 5,000 streams that watched them go by and never read",
	peers:    []peer{proxy, etcd},
	measures: []measure{replayCPU, replayTime, replayStalled},
	run:      runReplayStalled,
}

func runReplayStalled(t *trial) {
	// A window that may grow would have the load generator buffer every event of
	// every stream, and none would stall.
	const window = 64 << 10
	t.serve(rig.ProxyOptions{})
	// Fewer revisions would fit in a stream's buffers.
	revisions, streams := max(5000, t.size(30_000)), t.size(5000)
	l := newLedger(workload{prefixes: true, shared: true}, revisions)
	w, live := t.newWriter(l), t.newBystander(0)
	clients := make([]pb.WatchClient, t.size(50))
	for i := range clients {
		clients[i] = pb.NewWatchClient(rig.Conn(t, t.addr, grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(16*window)))
	}
	t.phase("stall", func(ctx context.Context) error {
		return inParallel(ctx, streams, maxCreating, func(_ context.Context, i int) error {
			// The streams must outlast inParallel's context.
			return openAndAbandon(ctx, clients[i%len(clients)], l.workload)
		})
	})
	// While the streams fill, each put is thousands of sends for etcd, and many
	// puts at once would time out.
	const filling = 1000
	fill := func(ctx context.Context) error { return w.flood(ctx, filling, historyWriters/10, 1) }
	write := func(ctx context.Context) error { return w.flood(ctx, revisions-filling, historyWriters, 1) }
	t.longPhase("write", 3, func(ctx context.Context) error { return inOrder(ctx, live.create, fill, write, live.ping, t.quiesce) })
	t.exitIfStopped()
	if t.peer == proxy {
		t.record(replayStalled, t.proxy.Metric("caddy_etcd_watches_catching_up"))
	} else {
		t.record(replayStalled, t.etcd.Metric("etcd_debugging_mvcc_slow_watcher_total"))
	}

	f := t.newFleet(l, shape{watches: 1, streams: 1, connections: 1})
	f.startRevision = firstRevision
	c := t.phase("replay", func(ctx context.Context) error { return inOrder(ctx, f.create, f.drain) })
	t.record(replayCPU, c.cpu)
	t.record(replayTime, c.wall)
}
