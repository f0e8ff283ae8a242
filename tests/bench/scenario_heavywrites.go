package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const compactionInterval = 2 * time.Second

var (
	heavyCancelled = measure{Name: "watches cancelled", Unit: asCount, Grows: true, Target: upTo(0)}
	heavyPuts      = measure{Name: "puts", Unit: perSecond}
	heavyReseeds   = measure{Name: "mirrors given up", Unit: asCount, Grows: true}
)

var heavyWritesScenario = scenario{
	name:     "heavy-writes",
	about:    "8 writers put 100 KB values for 20 s, with all history compacted every 2 s, under 10,000 watches on quiet keys",
	peers:    []peer{proxy, etcd},
	measures: []measure{heavyCancelled, heavyPuts, heavyReseeds},
	run:      runHeavyWrites,
}

func runHeavyWrites(t *trial) {
	// No writer comes near fastestRate with values of this size.
	const writers, valueSize, fastestRate = 8, 100_000, 20_000
	t.serve(rig.ProxyOptions{})
	watches := t.size(10_000)
	quiet := t.newWriter(newLedger(workload{}, 2*watches))
	f := t.newFleet(quiet.ledger, manyWatches(watches))
	f.mayBeCompacted = true
	putQuiet := func(ctx context.Context) error { return quiet.fill(ctx, 0, watches) }
	t.phase("create", func(ctx context.Context) error { return inOrder(ctx, f.create, putQuiet, f.drain) })

	heavy := t.newWriter(newLedger(workload{space: 1, valueSize: valueSize}, t.putsWithin(1, fastestRate)))
	write := func(ctx context.Context, wanted func() bool) error {
		for i := 0; wanted(); i++ {
			if err := heavy.put(ctx, i%writers); err != nil {
				return err
			}
		}
		return nil
	}
	compact := func(ctx context.Context) error { return compactSteadily(ctx, heavy, max(2, t.size(10))) }
	c := t.phase("write", func(ctx context.Context) error {
		return t.capIfOverloaded(alongside(ctx, compact, slices.Repeat([]background{write}, writers)...))
	})
	t.record(heavyPuts, float64(t.progress.Load())/c.wall)
	t.record(heavyCancelled, float64(f.compacted.Load()))

	// A watch has survived only if it gets the next put on its key.
	t.phase("check", func(ctx context.Context) error {
		if err := putQuiet(ctx); err != nil {
			return err
		}
		due := f.due()
		return until(ctx, pollInterval, func() bool { return f.accepted.Load()+f.compacted.Load() >= due })
	})
	t.record(heavyCancelled, float64(f.compacted.Load()))
	if t.peer == proxy && t.proxy.Running() {
		t.record(heavyReseeds, t.proxy.Metric("caddy_etcd_reseeds_total"))
	}
}

// compactSteadily compacts to the current revision, so many times.
func compactSteadily(ctx context.Context, w *writer, times int) error {
	var compacted int64
	for range times {
		if err := sleep(ctx, compactionInterval); err != nil {
			return err
		}
		rev, err := w.head(ctx)
		if err != nil {
			return err
		}
		if rev == compacted {
			continue
		}
		if _, err := w.kv.Compact(ctx, &pb.CompactionRequest{Revision: rev}); err != nil {
			return fmt.Errorf("compaction: %w", err)
		}
		compacted = rev
	}
	return nil
}
