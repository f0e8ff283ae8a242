package main

import (
	"context"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// bystanderPause is the time between the live watcher's puts, and so the
// shortest stall that is sure to be seen.
const bystanderPause = 20 * time.Millisecond

var (
	stormCPU   = measure{Name: "CPU to catch up", Unit: inSeconds, Grows: true, Target: atMost(1.0/15, etcd)}
	stormStall = measure{Name: "live watcher's worst delay", Unit: inSeconds, Grows: true, Target: atMost(0.5, etcd)}
	stormTime  = measure{Name: "time to catch up", Unit: inSeconds, Grows: true}
)

func stormScenario(name string, watches int) scenario {
	return scenario{
		name:     name,
		about:    fmt.Sprintf("%s unique watches resume over 50,000 missed revisions, beside a live watcher", humanize.Comma(int64(watches))),
		peers:    []peer{proxy, etcd},
		measures: []measure{stormCPU, stormStall, stormTime},
		run:      func(t *trial) { runStorm(t, t.size(watches)) },
	}
}

func runStorm(t *trial, watches int) {
	t.serve(rig.ProxyOptions{})
	revisions := t.size(50_000)
	missed := newLedger(workload{}, revisions)
	live := newLedger(workload{space: 1}, 2*int(t.TimeCap/bystanderPause)+2)
	missedWriter, liveWriter := t.newWriter(missed), t.newWriter(live)
	bystander := t.newFleet(live, shape{watches: 1, streams: 1, connections: 1})
	ping := func(ctx context.Context) error {
		if err := liveWriter.put(ctx, 0); err != nil {
			return err
		}
		return bystander.drain(ctx)
	}

	t.phase("write", func(ctx context.Context) error {
		const writers = 100
		if err := bystander.create(ctx); err != nil {
			return err
		}
		if err := missedWriter.flood(ctx, revisions, writers, watches); err != nil {
			return err
		}
		// Once this is delivered the server has the whole backlog.
		return ping(ctx)
	})

	f := t.newFleet(missed, manyWatches(watches))
	f.startRevision = firstRevision
	first := live.len()
	c := t.phase("resume", func(ctx context.Context) error {
		group, ctx := errgroup.WithContext(ctx)
		caughtUp := make(chan struct{})
		group.Go(func() error {
			defer close(caughtUp)
			return inOrder(ctx, f.create, f.drain, f.sync)
		})
		group.Go(func() error {
			for {
				if err := ping(ctx); err != nil {
					return err
				}
				select {
				case <-caughtUp:
					return nil
				case <-time.After(bystanderPause):
				}
			}
		})
		return group.Wait()
	})
	t.record(stormCPU, c.cpu)
	t.record(stormTime, c.wall)
	t.record(stormStall, live.latency(first, 1))
}
