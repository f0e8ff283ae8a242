package main

import "time"

var (
	sparseCPU    = measure{Name: "CPU per event", Unit: inSeconds, Target: atMost(1, etcd)}
	sparseMemory = measure{Name: "peak RSS over idle", Unit: inBytes, Grows: true}
)

var sparseScenario = scenario{
	name:     "sparse",
	about:    "2,000 streams on one prefix over 200 connections, 20 puts a second",
	peers:    allPeers,
	measures: []measure{sparseCPU, sparseMemory, fanoutP99},
	run: func(t *trial) {
		const rate = 20
		runFanout(t, int(t.span(5*time.Second).Seconds()*rate), rate, sparseCPU, sparseMemory)
	},
}
