package main

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	reconnectCPU   = measure{Name: "CPU per client", Unit: inSeconds, Grows: true, Target: atMost(1, etcd)}
	reconnectLoad  = measure{Name: "etcd's CPU per client", Unit: inSeconds, Grows: true, Target: atMost(1, etcd)}
	reconnectStall = measure{Name: "live watcher's worst delay", Unit: inSeconds, Grows: true, Target: atMost(1, etcd)}
)

// This is what the clients of a lost proxy do to the others, and has all that makes production
// hard at once. The CPU figures include the puts.
var reconnectScenario = scenario{
	name:     "reconnect",
	about:    "8,000 TLS clients, each with its own login, connect and resume from random revisions among 50,000, under 1,000 puts a second",
	peers:    []peer{proxy, etcd},
	tls:      true,
	tokens:   jwtTokens,
	measures: []measure{loginsRSS, reconnectCPU, reconnectLoad, reconnectStall, stormTime, stormPuts},
	run:      runReconnect,
}

func runReconnect(t *trial) {
	t.serve(rig.ProxyOptions{})
	n, revisions := t.size(8000), t.size(50_000)
	l := newLedger(workload{}, revisions+t.putsWithin(1, steadyRate))
	w, live := t.newWriter(l), t.newBystander(1)
	write := func(ctx context.Context) error { return w.flood(ctx, revisions, historyWriters, n) }
	t.longPhase("write", 2, func(ctx context.Context) error { return inOrder(ctx, live.create, write, live.ping) })

	clients, idle := t.logInClients(n)
	f := t.newFleetOn(clients, l, n, n)
	f.spreadStarts(firstRevision, firstRevision+int64(revisions)-1)
	c := t.phase("resume", func(ctx context.Context) error {
		if err := alongside(ctx, f.catchUp, live.pingSteadily, w.steadily(steadyRate, n)); err != nil {
			return t.capIfOverloaded(err)
		}
		return f.drain(ctx)
	})
	t.record(loginsRSS, (c.end.rss-idle.rss)/float64(n))
	t.record(reconnectCPU, c.cpu/float64(n))
	t.record(reconnectLoad, c.etcdCPU/float64(n))
	t.record(reconnectStall, live.worst.Seconds())
	t.record(stormTime, c.wall)
	t.record(stormPuts, float64(l.len()-revisions)/c.wall)
}
