package main

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	oneKeyFew    = measure{Name: "CPU per put, 1/10 of the watches", Unit: inSeconds, Grows: true}
	oneKeyAll    = measure{Name: "CPU per put, all watches", Unit: inSeconds, Grows: true}
	oneKeyGrowth = measure{Name: "growth of CPU per put", Unit: inTimes, Grows: true, Target: upTo(12)}
)

var oneKeyScenario = scenario{
	name:     "one-key",
	about:    "one put at a time goes to 100,000 watches of one key on one stream, then to 1,000,000",
	peers:    []peer{proxy, etcd},
	measures: []measure{oneKeyFew, oneKeyAll, oneKeyGrowth},
	run:      runOneKey,
}

func runOneKey(t *trial) {
	t.serve(rig.ProxyOptions{})
	few := putToCrowd(t, "few", workload{shared: true}, t.size(100_000), 10)
	t.record(oneKeyFew, few)
	all := putToCrowd(t, "all", workload{space: 1, shared: true}, t.size(1_000_000), 3)
	t.record(oneKeyAll, all)
	t.record(oneKeyGrowth, all/few)
}

// putToCrowd returns the CPU time for each put. After a cap it still divides by
// all the puts, which gives a lower bound.
func putToCrowd(t *trial, name string, key workload, watches, puts int) float64 {
	l := newLedger(key, puts)
	w, f := t.newWriter(l), t.newFleet(l, shape{watches: watches, streams: 1, connections: 1})
	defer f.close()
	t.longPhase("create "+name, 2, func(ctx context.Context) error { return inOrder(ctx, f.create, t.quiesce) })
	c := t.phase("deliver "+name, func(ctx context.Context) error {
		for range puts {
			if err := w.put(ctx, 0); err != nil {
				return t.capIfOverloaded(err)
			}
			if err := f.drain(ctx); err != nil {
				return err
			}
		}
		return nil
	})
	return c.cpu / float64(puts)
}
