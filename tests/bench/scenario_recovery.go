package main

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// recoveryOutage is long enough for a proxy's first reconnects to fail.
const recoveryOutage = time.Second

var (
	recoveryTime  = measure{Name: "etcd's return to the last event", Unit: inSeconds, Grows: true, Target: atMost(0.1, grpcProxy)}
	recoveryWrite = measure{Name: "of which writing the keys", Unit: inSeconds}
)

var recoveryScenario = scenario{
	name:     "recovery",
	about:    "etcd is killed under 100,000 watches; when it is healthy again, every watched key is put",
	peers:    []peer{proxy, grpcProxy},
	measures: []measure{recoveryTime, recoveryWrite},
	run:      runRecovery,
}

func runRecovery(t *trial) {
	t.serve(rig.ProxyOptions{})
	watches := t.size(100_000)
	l := newLedger(workload{}, watches)
	f := t.newFleet(l, manyWatches(watches))
	t.longPhase("create", 2, f.create)
	t.exitIfStopped()

	t.etcd.Kill()
	time.Sleep(recoveryOutage)
	t.etcd.Restart()
	t.etcd.WaitReady()

	w := t.newWriter(l)
	c := t.phase("recover", func(ctx context.Context) error {
		start := time.Now()
		if err := w.fill(ctx, 0, watches); err != nil {
			return err
		}
		t.record(recoveryWrite, time.Since(start).Seconds())
		return f.drain(ctx)
	})
	t.record(recoveryTime, c.wall)
}
