package main

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	spreadKeysCPU        = measure{Name: "CPU, keys", Unit: inSeconds, Grows: true, Target: atMost(0.5, etcd)}
	spreadKeysGrowth     = measure{Name: "keys, over 1/4 of the history", Unit: inTimes, Grows: true, Target: upTo(5)}
	spreadPrefixesCPU    = measure{Name: "CPU, prefixes", Unit: inSeconds, Grows: true, Target: atMost(0.5, etcd)}
	spreadPrefixesGrowth = measure{Name: "prefixes, over 1/4 of the history", Unit: inTimes, Grows: true, Target: upTo(5)}
)

// The proxy can tell from its index that a key has not changed, but must read the
// history for a prefix. So both are measured, on one history, as that is slow to write.
var spreadScenario = scenario{
	name:     "spread",
	about:    "1,000 streams of one quiet key each resume from random revisions among 50,000, then 200,000; and the same with prefixes",
	peers:    []peer{proxy, etcd},
	measures: []measure{spreadKeysCPU, spreadKeysGrowth, spreadPrefixesCPU, spreadPrefixesGrowth},
	run:      runSpread,
}

func runSpread(t *trial) {
	t.serve(rig.ProxyOptions{})
	short, long, streams := t.size(50_000), t.size(200_000), t.size(1000)
	history, live := t.newWriter(newLedger(workload{}, long)), t.newBystander(0)
	// Each round has topics of its own, which exist before the history begins.
	quiet := func(w workload) *writer { return t.newWriter(newLedger(w, 2*streams)) }
	shortKeys, shortPrefixes := quiet(workload{space: 2}), quiet(workload{space: 3, prefixes: true})
	longKeys, longPrefixes := quiet(workload{space: 4}), quiet(workload{space: 5, prefixes: true})

	var before, last int64
	t.phase("write the quiet keys", func(ctx context.Context) (err error) {
		for _, w := range []*writer{shortKeys, shortPrefixes, longKeys, longPrefixes} {
			if err := w.fill(ctx, 0, streams); err != nil {
				return err
			}
		}
		if before, err = history.head(ctx); err != nil {
			return err
		}
		return live.create(ctx)
	})
	extend := func(name string, revisions int) {
		t.longPhase(name, 3, func(ctx context.Context) (err error) {
			if err := history.flood(ctx, revisions, historyWriters, t.size(10_000)); err != nil {
				return err
			}
			if last, err = history.head(ctx); err != nil {
				return err
			}
			return inOrder(ctx, live.ping, t.quiesce)
		})
	}
	// resume hands over its CPU time before the check, which a cap would not let run.
	resume := func(name string, w *writer, measured func(cpu float64)) {
		f := t.newFleet(w.ledger, shape{watches: streams, streams: streams, connections: t.size(100)})
		f.spreadStarts(before+1, last)
		measured(t.phase("resume "+name, f.catchUp).cpu)
		t.phase("check "+name, func(ctx context.Context) error {
			if err := w.fill(ctx, 0, streams); err != nil {
				return err
			}
			if err := f.drain(ctx); err != nil {
				return err
			}
			f.close()
			return t.quiesce(ctx)
		})
	}

	var keysBase, prefixesBase float64
	extend("write short", short)
	resume("keys short", shortKeys, func(cpu float64) { keysBase = cpu })
	resume("prefixes short", shortPrefixes, func(cpu float64) { prefixesBase = cpu })

	extend("write long", long-short)
	resume("keys long", longKeys, func(cpu float64) {
		t.record(spreadKeysCPU, cpu)
		t.record(spreadKeysGrowth, cpu/keysBase)
	})
	resume("prefixes long", longPrefixes, func(cpu float64) {
		t.record(spreadPrefixesCPU, cpu)
		t.record(spreadPrefixesGrowth, cpu/prefixesBase)
	})
}
