package main

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	streamsRSS    = measure{Name: "RSS per stream", Unit: inBytes, Target: upTo(3000)}
	streamsCreate = measure{Name: "CPU per stream", Unit: inSeconds}
	streamsOpened = measure{Name: "streams opened", Unit: asCount, Grows: true}
)

var streamsScenario = scenario{
	name:     "streams-1m",
	about:    "1,000,000 streams of one watch each on 10,000 connections, then 1,000 puts a second",
	peers:    []peer{proxy, etcd},
	measures: []measure{streamsRSS, streamsCreate, streamsOpened},
	run:      runStreams,
}

func runStreams(t *trial) {
	idle := t.serve(rig.ProxyOptions{})
	streams, puts := t.size(1_000_000), t.steadyPuts()
	l := newLedger(workload{}, puts)
	s, w := t.newSwarm(l, streams, t.size(10_000)), t.newWriter(l)
	t.phase("connect", func(ctx context.Context) error { return s.connect(ctx, maxCreating) })
	c := t.longPhase("open", 2, func(ctx context.Context) error { return s.open(ctx, maxCreating) })
	opened := float64(s.opened.Load())
	t.record(streamsCreate, c.cpu/opened)
	t.record(streamsOpened, opened)
	if !t.capped() {
		c = t.phase("deliver", func(ctx context.Context) error {
			if err := w.pace(ctx, puts, steadyRate, streams); err != nil {
				return err
			}
			return s.drain(ctx)
		})
	}
	t.record(streamsRSS, (c.end.rss-idle.rss)/opened)
}

var (
	streamStormStall = measure{Name: "live watcher's worst delay", Unit: inSeconds, Grows: true, Target: upTo(0.5)}
	streamStormCPU   = measure{Name: "CPU to catch up", Unit: inSeconds, Grows: true}
)

var streamStormScenario = scenario{
	name:     "streams-storm",
	about:    "100,000 streams of one watch each, on 10,000 connections, all resume at once from random revisions among 20,000, under 1,000 puts a second, beside a live watcher",
	peers:    []peer{proxy, etcd},
	measures: []measure{streamStormStall, streamStormCPU, stormTime},
	run:      runStreamStorm,
}

func runStreamStorm(t *trial) {
	t.serve(rig.ProxyOptions{})
	streams, connections, revisions := t.size(100_000), t.size(10_000), t.size(20_000)
	l := newLedger(workload{}, revisions+t.putsWithin(1, steadyRate))
	s, w, live := t.newSwarm(l, streams, connections), t.newWriter(l), t.newBystander(1)
	t.phase("write", func(ctx context.Context) error {
		write := func(ctx context.Context) error { return w.flood(ctx, revisions, historyWriters, streams) }
		connect := func(ctx context.Context) error { return s.connect(ctx, maxCreating) }
		return inOrder(ctx, live.create, write, connect, live.ping, t.quiesce)
	})
	s.spreadStarts(firstRevision, firstRevision+int64(revisions)-1)
	c := t.phase("resume", func(ctx context.Context) error {
		resume := func(ctx context.Context) error {
			if err := s.open(ctx, connections); err != nil {
				return err
			}
			return s.drain(ctx)
		}
		if err := alongside(ctx, resume, live.pingSteadily, w.steadily(steadyRate, streams)); err != nil {
			return t.capIfOverloaded(err)
		}
		return s.drain(ctx)
	})
	t.record(streamStormStall, live.worst.Seconds())
	t.record(streamStormCPU, c.cpu)
	t.record(stormTime, c.wall)
}
