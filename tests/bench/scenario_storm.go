package main

import (
	"context"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	stormCPU       = measure{Name: "CPU to catch up", Unit: inSeconds, Grows: true, Target: atMost(1.0/15, etcd)}
	spreadStormCPU = measure{Name: "CPU to catch up", Unit: inSeconds, Grows: true, Target: atMost(1.0/30, etcd)}
	stormStall     = measure{Name: "live watcher's worst delay", Unit: inSeconds, Grows: true, Target: atMost(0.5, etcd)}
	stormTime      = measure{Name: "time to catch up", Unit: inSeconds, Grows: true}
	stormPuts      = measure{Name: "puts meanwhile", Unit: perSecond}
)

// A storm is many unique watches that resume at once.
type storm struct {
	watches int
	// spread gives each watch its own start. Otherwise all have missed everything.
	spread bool
	// rate is how many puts a second the watched keys get meanwhile.
	rate int
	// caps is how many time caps the catching up may take.
	caps int
	cpu  measure
}

func stormScenario(name string, watches int) scenario {
	return scenario{
		name:     name,
		about:    fmt.Sprintf("%s unique watches resume over 50,000 missed revisions, beside a live watcher", humanize.Comma(int64(watches))),
		peers:    []peer{proxy, etcd},
		measures: []measure{stormCPU, stormStall, stormTime},
		run:      storm{watches: watches, caps: 1, cpu: stormCPU}.run,
	}
}

var spreadMillionScenario = scenario{
	name:     "spread-1m",
	about:    "1,000,000 unique watches resume from random revisions among 50,000, under 1,000 puts a second, beside a live watcher",
	peers:    []peer{proxy, etcd},
	measures: []measure{spreadStormCPU, stormStall, stormTime, stormPuts},
	// Only after minutes has etcd spent enough for a lower bound to decide the target.
	run: storm{watches: 1_000_000, spread: true, rate: steadyRate, caps: 5, cpu: spreadStormCPU}.run,
}

func (s storm) run(t *trial) {
	t.serve(rig.ProxyOptions{})
	watches, revisions := t.size(s.watches), t.size(50_000)
	l := newLedger(workload{}, revisions+t.putsWithin(s.caps, s.rate))
	w, live := t.newWriter(l), t.newBystander(s.caps)
	write := func(ctx context.Context) error { return w.flood(ctx, revisions, historyWriters, watches) }
	t.phase("write", func(ctx context.Context) error { return inOrder(ctx, live.create, write, live.ping) })

	f := t.newFleet(l, manyWatches(watches))
	f.startRevision = firstRevision
	if s.spread {
		f.spreadStarts(firstRevision, firstRevision+int64(revisions)-1)
	}
	loads := []background{live.pingSteadily}
	if s.rate > 0 {
		loads = append(loads, w.steadily(s.rate, watches))
	}
	c := t.longPhase("resume", s.caps, func(ctx context.Context) error {
		if err := alongside(ctx, f.catchUp, loads...); err != nil {
			return t.capIfOverloaded(err)
		}
		return f.drain(ctx)
	})
	t.record(s.cpu, c.cpu)
	t.record(stormTime, c.wall)
	t.record(stormStall, live.worst.Seconds())
	t.record(stormPuts, float64(l.len()-revisions)/c.wall)
}
