package main

var (
	prefixesRSS    = measure{Name: "RSS per watch", Unit: inBytes, Target: atMost(0.25, etcd)}
	prefixesCreate = measure{Name: "CPU per create", Unit: inSeconds, Target: atMost(0.6, etcd)}
)

var prefixesScenario = scenario{
	name:     "prefixes",
	about:    "1,000,000 unique prefix watches on 100 streams, then 1,000 puts a second",
	peers:    []peer{proxy, etcd},
	measures: []measure{prefixesRSS, prefixesCreate},
	run:      func(t *trial) { runUnique(t, workload{prefixes: true}, prefixesRSS, prefixesCreate) },
}
