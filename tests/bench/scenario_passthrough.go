package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	passthroughPuts   = measure{Name: "puts", Unit: perSecond, Target: atLeast(1, grpcProxy)}
	passthroughGets   = measure{Name: "gets", Unit: perSecond, Target: atLeast(1, grpcProxy)}
	passthroughPutCPU = measure{Name: "CPU per put", Unit: inSeconds}
	passthroughGetCPU = measure{Name: "CPU per get", Unit: inSeconds}
)

var passthroughScenario = scenario{
	name:     "passthrough",
	about:    "100 clients, each on its own connection and key, put and then get linearizably",
	peers:    allPeers,
	measures: []measure{passthroughPuts, passthroughGets, passthroughPutCPU, passthroughGetCPU},
	run:      runPassthrough,
}

func runPassthrough(t *trial) {
	// Far more puts a second than one etcd can commit.
	const rateCeiling = 500_000
	t.serve(rig.ProxyOptions{})
	span := t.span(4 * time.Second)
	l := newLedger(workload{}, int(span.Seconds()*rateCeiling))
	clients := make([]*writer, t.size(100))
	for i := range clients {
		clients[i] = &writer{trial: t, ledger: l, kv: pb.NewKVClient(t.dial(t.addr))}
	}
	// A fresh key's version counts its puts, which exposes a stale read.
	versions := make([]int64, len(clients))
	put := func(ctx context.Context, i int) error {
		versions[i]++
		return clients[i].put(ctx, i)
	}
	get := func(ctx context.Context, i int) error {
		key, _ := l.rangeOf(i)
		resp, err := clients[i].kv.Range(ctx, &pb.RangeRequest{Key: key})
		if err != nil {
			return fmt.Errorf("get: %w", err)
		}
		if len(resp.Kvs) != 1 || resp.Kvs[0].Version != versions[i] {
			t.condemn(fmt.Errorf("a get of %q did not return its latest put", key))
		} else if _, err := l.check(i, resp.Kvs[0]); err != nil {
			t.condemn(err)
		}
		t.advance(1)
		return nil
	}
	saturate := func(name string, call func(context.Context, int) error, rate, cpu measure) {
		var calls atomic.Int64
		c := t.phase(name, func(ctx context.Context) error {
			end := time.Now().Add(span)
			return inParallel(ctx, len(clients), len(clients), func(ctx context.Context, i int) error {
				for time.Now().Before(end) {
					if err := call(ctx, i); err != nil {
						return err
					}
					calls.Add(1)
				}
				return nil
			})
		})
		t.record(rate, float64(calls.Load())/c.wall)
		t.record(cpu, c.cpu/float64(calls.Load()))
	}

	t.phase("connect", func(ctx context.Context) error { return inParallel(ctx, len(clients), len(clients), put) })
	saturate("put", put, passthroughPuts, passthroughPutCPU)
	saturate("get", get, passthroughGets, passthroughGetCPU)
}
