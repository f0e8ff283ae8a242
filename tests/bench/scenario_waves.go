package main

import (
	"context"
	"fmt"
	"regexp"
	"strconv"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	wavesBefore = measure{Name: "live heap before", Unit: inBytes}
	wavesAdded  = measure{Name: "live heap added", Unit: inBytes, Target: upTo(20 << 20)}
)

var wavesScenario = scenario{
	name:     "waves",
	about:    "12 waves of 100,000 watches come and go, with keys of 32 to 208 bytes, beside one watch that stays",
	peers:    []peer{proxy, etcd},
	measures: []measure{wavesBefore, wavesAdded},
	run:      runWaves,
}

// runWaves uses one connection, so that the watch that stays is in the same
// index as the waves.
func runWaves(t *trial) {
	const waves, streams, puts, keyGrowth = 12, 10, 100, 16
	if t.peer == etcd {
		t.etcd.Flags = append(t.etcd.Flags, "--enable-pprof")
		t.etcd.Restart()
		t.etcd.WaitReady()
	}
	t.serve(rig.ProxyOptions{})
	pprofAddr, open := t.etcd.Addr, func() float64 { return t.etcd.Metric("etcd_debugging_mvcc_watcher_total") }
	if t.peer == proxy {
		pprofAddr, open = t.proxy.Admin, func() float64 { return t.proxy.Metric("caddy_etcd_watches") }
	}
	clients := []pb.WatchClient{pb.NewWatchClient(t.dial(t.addr))}
	stayer := t.newFleetOn(clients, newLedger(workload{space: 1}, 2), 1, 1)
	w := t.newWriter(stayer.ledger)
	// weigh also shows that the watch has stayed.
	weigh := func(name string) (heap float64) {
		t.phase(name, func(ctx context.Context) (err error) {
			put := func(ctx context.Context) error { return w.put(ctx, 0) }
			if err := inOrder(ctx, stayer.create, put, stayer.drain, t.quiesce); err != nil {
				return err
			}
			heap, err = liveHeap(ctx, pprofAddr)
			return err
		})
		t.exitIfStopped()
		return heap
	}

	before := weigh("before")
	t.record(wavesBefore, before)
	watches := t.size(100_000)
	for i := range waves {
		l := newLedger(workload{padding: i * keyGrowth}, puts)
		f, w := t.newFleetOn(clients, l, watches, streams), t.newWriter(l)
		write := func(ctx context.Context) error { return w.flood(ctx, puts, historyWriters, watches) }
		t.phase(fmt.Sprintf("wave %d", i+1), func(ctx context.Context) error {
			if err := inOrder(ctx, f.create, write, f.drain); err != nil {
				return err
			}
			f.close()
			return until(ctx, sampleInterval, func() bool { return open() == 1 })
		})
	}
	t.record(wavesAdded, weigh("after")-before)
}

var heapAlloc = regexp.MustCompile(`(?m)^# HeapAlloc = (\d+)$`)

// liveHeap has a Go program collect its garbage, and returns the bytes that are
// left. It takes two collections to empty a sync.Pool.
func liveHeap(ctx context.Context, addr string) (float64, error) {
	const query = "heap?gc=1&debug=1"
	if _, err := fetchProfile(ctx, addr, query); err != nil {
		return 0, err
	}
	text, err := fetchProfile(ctx, addr, query)
	if err != nil {
		return 0, err
	}
	match := heapAlloc.FindSubmatch(text)
	if match == nil {
		return 0, fmt.Errorf("the heap profile of %s does not state HeapAlloc", addr)
	}
	return strconv.ParseFloat(string(match[1]), 64)
}
