package main

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	tenMillionPeak   = measure{Name: "peak RSS", Unit: inBytes, Grows: true, Target: upTo(2.5 * (1 << 30))}
	tenMillionCreate = measure{Name: "CPU per create", Unit: inSeconds}
	tenMillionFew    = measure{Name: "CPU per event, 1/100 of the watches", Unit: inSeconds}
	tenMillionAll    = measure{Name: "CPU per event, all watches", Unit: inSeconds}
	tenMillionGrowth = measure{Name: "growth of CPU per event", Unit: inTimes, Target: upTo(1.5)}
)

var tenMillionScenario = scenario{
	name:     "ten-million",
	about:    "1,000 puts a second under 100,000 unique single-key watches, then under 10,000,000",
	peers:    []peer{proxy},
	measures: []measure{tenMillionPeak, tenMillionCreate, tenMillionFew, tenMillionAll, tenMillionGrowth},
	run:      runTenMillion,
}

func runTenMillion(t *trial) {
	t.serve(rig.ProxyOptions{})
	few, all, puts := t.size(100_000), t.size(10_000_000), t.steadyPuts()
	f := t.newFleet(newLedger(workload{}, 2*puts), manyWatches(all))

	t.phase("create few", func(ctx context.Context) error { return f.grow(ctx, few) })
	c, events := f.deliver("deliver few", puts, steadyRate, few)
	base := c.cpu / events
	t.record(tenMillionFew, base)

	c = t.longPhase("create all", 5, f.create)
	t.record(tenMillionCreate, c.cpu/float64(f.requested()-few))
	if !t.capped() {
		c, events = f.deliver("deliver all", puts, steadyRate, all)
		t.record(tenMillionAll, c.cpu/events)
		t.record(tenMillionGrowth, c.cpu/events/base)
	}
	t.record(tenMillionPeak, c.end.highWater)
}
