package main

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	seedTime         = measure{Name: "start to ready", Unit: inSeconds, Grows: true}
	seedPeak         = measure{Name: "peak RSS", Unit: inBytes, Grows: true}
	seedAnon         = measure{Name: "peak anonymous memory", Unit: inBytes, Grows: true}
	seedTimeGrowth   = measure{Name: "time, over 1/10 of the keys", Unit: inTimes, Grows: true, Target: upTo(12)}
	seedCPUGrowth    = measure{Name: "CPU, over 1/10 of the keys", Unit: inTimes, Grows: true, Target: upTo(12)}
	seedMemoryGrowth = measure{Name: "peak RSS, over 1/10 of the keys", Unit: inTimes, Grows: true, Target: upTo(12)}
)

var seedScenario = scenario{
	name:     "seed",
	about:    "a new proxy starts on 100,000 keys, and another on 1,000,000",
	peers:    []peer{proxy},
	measures: []measure{seedTime, seedPeak, seedAnon, seedTimeGrowth, seedCPUGrowth, seedMemoryGrowth},
	run:      runSeed,
}

func runSeed(t *trial) {
	few, all := t.size(100_000), t.size(1_000_000)
	l := newLedger(workload{}, all)
	w := t.newWriter(l)

	t.phase("write few", func(ctx context.Context) error { return w.fill(ctx, 0, few) })
	small := seedProxy(t, "few", "")
	checkSeeded(t, l, "check few")

	t.longPhase("write all", 2, func(ctx context.Context) error { return w.fill(ctx, few, all) })
	large := seedProxy(t, "all", "")
	t.record(seedTime, large.wall)
	t.record(seedPeak, large.end.highWater)
	t.record(seedAnon, large.peakAnon)
	t.record(seedTimeGrowth, large.wall/small.wall)
	t.record(seedCPUGrowth, large.end.cpu/small.end.cpu)
	t.record(seedMemoryGrowth, large.end.highWater/small.end.highWater)
	checkSeeded(t, l, "check all")
}

// seedProxy starts a proxy and waits until it is ready. The time counts from
// the start of the process, since seeding begins before the phase can.
func seedProxy(t *trial, name, cluster string) cost {
	t.exitIfStopped()
	t.caddy()
	start := time.Now()
	t.serve(rig.ProxyOptions{Cluster: cluster, NoWait: true})
	launch := time.Since(start)
	c := t.phase("seed "+name, func(ctx context.Context) error { return until(ctx, 5*pollInterval, t.proxy.Ready) })
	c.wall += launch.Seconds()
	return c
}

// checkSeeded replays the history of some keys through the proxy, and ends it.
func checkSeeded(t *trial, l *ledger, name string) {
	f := t.newFleet(l, shape{watches: t.size(10_000), streams: 1, connections: 1})
	f.startRevision = firstRevision
	t.phase(name, func(ctx context.Context) error { return inOrder(ctx, f.create, f.drain) })
	f.close()
	t.proxy.Kill()
	t.server = nil
}
