package main

import (
	"time"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// The load of every scenario with many unique watches.
const (
	manyStreams     = 100
	manyConnections = 10
	steadyRate      = 1000
	steadySpan      = 5 * time.Second
)

func manyWatches(n int) shape {
	return shape{watches: n, streams: manyStreams, connections: manyConnections}
}

func (t *trial) steadyPuts() int { return int(t.span(steadySpan).Seconds() * steadyRate) }

var (
	keysRSS      = measure{Name: "RSS per watch", Unit: inBytes, Target: atMost(1.0/6, etcd)}
	keysCreate   = measure{Name: "CPU per create", Unit: inSeconds, Target: atMost(0.5, etcd)}
	keysWatchers = measure{Name: "watchers on etcd", Unit: asCount, Grows: true, Target: upTo(1)}
	keysP50      = measure{Name: "put to event, p50", Unit: inSeconds, Target: within(0.5e-3, etcd)}
	keysP99      = measure{Name: "put to event, p99", Unit: inSeconds, Target: atMost(2, etcd)}
)

var keysScenario = scenario{
	name:     "keys",
	about:    "1,000,000 unique single-key watches on 100 streams, then 1,000 puts a second",
	peers:    usualPeers,
	measures: []measure{keysRSS, keysCreate, keysWatchers, keysP50, keysP99},
	run: func(t *trial) {
		l := runUnique(t, workload{}, keysRSS, keysCreate)
		t.record(keysP50, l.latency(0, 0.5))
		t.record(keysP99, l.latency(0, 0.99))
		t.exitIfStopped()
		t.record(keysWatchers, t.etcd.Metric("etcd_debugging_mvcc_watcher_total"))
	},
}

// runUnique creates a million unique watches and puts at the steady rate. RSS
// per watch is the growth from the idle server to the end of the puts.
func runUnique(t *trial, w workload, rssPerWatch, cpuPerCreate measure) *ledger {
	idle := t.serve(rig.ProxyOptions{})
	watches, puts := t.size(1_000_000), t.steadyPuts()
	f := t.newFleet(newLedger(w, puts), manyWatches(watches))

	c := t.phase("create", f.create)
	created := float64(f.requested())
	t.record(cpuPerCreate, c.cpu/created)
	if !t.capped() {
		c, _ = f.deliver("deliver", puts, steadyRate, watches)
	}
	t.record(rssPerWatch, (c.end.rss-idle.rss)/created)
	return f.ledger
}
