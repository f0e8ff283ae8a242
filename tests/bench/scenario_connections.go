package main

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var connectionsRSS = measure{Name: "RSS per connection", Unit: inBytes, Target: atMost(0.9, etcd)}

var connectionsScenario = scenario{
	name:     "connections",
	about:    "8,000 connections with one watch each, and one event on each",
	peers:    allPeers,
	measures: []measure{connectionsRSS},
	run:      runConnections,
}

func runConnections(t *trial) {
	idle := t.serve(rig.ProxyOptions{})
	n := t.size(8000)
	l := newLedger(workload{}, n)
	f, w := t.newFleet(l, shape{watches: n, streams: n, connections: n}), t.newWriter(l)
	t.phase("connect", f.create)
	// A connection that has never carried an event may not have its buffers yet.
	c := t.phase("deliver", func(ctx context.Context) error {
		if err := w.fill(ctx, 0, n); err != nil {
			return err
		}
		return f.drain(ctx)
	})
	t.record(connectionsRSS, (c.end.rss-idle.rss)/float64(n))
}
