package main

import "github.com/caddyetcd/caddy-etcd/tests/rig"

var (
	fanoutCPU    = measure{Name: "CPU per event", Unit: inSeconds, Target: atMost(0.5, grpcProxy)}
	fanoutMemory = measure{Name: "peak RSS over idle", Unit: inBytes, Grows: true, Target: atMost(0.1, grpcProxy)}
	fanoutP99    = measure{Name: "put to last event, p99", Unit: inSeconds}
)

var fanoutScenario = scenario{
	name:     "fanout",
	about:    "2,000 streams on one prefix over 200 connections, 1,000 puts at 1,000 a second",
	peers:    usualPeers,
	measures: []measure{fanoutCPU, fanoutMemory, fanoutP99},
	run:      func(t *trial) { runFanout(t, 1000, 1000, fanoutCPU, fanoutMemory) },
}

func runFanout(t *trial, puts, rate int, cpuPerEvent, memory measure) {
	idle := t.serve(rig.ProxyOptions{})
	l := newLedger(workload{prefixes: true, shared: true}, puts)
	streams := t.size(2000)
	f := t.newFleet(l, shape{watches: streams, streams: streams, connections: t.size(200)})
	t.phase("create", f.create)
	c, events := f.deliver("deliver", puts, rate, 1)
	t.record(cpuPerEvent, c.cpu/events)
	t.record(memory, c.peakRSS-idle.rss)
	t.record(fanoutP99, l.latency(0, 0.99))
}
