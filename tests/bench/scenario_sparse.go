package main

import "time"

var sparseMemory = measure{Name: "peak RSS over idle", Unit: inBytes, Grows: true}

// sparseScenario has a target for the CPU of an event, as a share of etcd's.
func sparseScenario(name string, secure bool, share float64) scenario {
	cpu := measure{Name: "CPU per event", Unit: inSeconds, Target: atMost(share, etcd)}
	return scenario{
		name:     name,
		about:    "2,000 streams on one prefix over 200 connections, 20 puts a second",
		peers:    []peer{proxy, etcd},
		tls:      secure,
		measures: []measure{cpu, sparseMemory, fanoutP99},
		run: func(t *trial) {
			const rate = 20
			runFanout(t, int(t.span(5*time.Second).Seconds()*rate), rate, cpu, sparseMemory)
		},
	}
}
