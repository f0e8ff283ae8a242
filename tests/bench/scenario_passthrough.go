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
	passthroughPutCPU = measure{Name: "CPU per put", Unit: inSeconds, Target: atMost(1.15, grpcProxy)}
	passthroughGetCPU = measure{Name: "CPU per get", Unit: inSeconds, Target: atMost(1, grpcProxy)}

	mirrorGetCPU  = measure{Name: "CPU per get", Unit: inSeconds, Target: atMost(0.8, grpcProxy)}
	mirrorGetLoad = measure{Name: "etcd's CPU per get", Unit: inSeconds, Target: atMost(0.2, grpcProxy)}
)

var passthroughScenario = scenario{
	name:     "passthrough",
	about:    "100 clients, each on its own connection and key, put and then get linearizably",
	peers:    usualPeers,
	measures: []measure{passthroughPuts, passthroughGets, passthroughPutCPU, passthroughGetCPU},
	run: func(t *trial) {
		c := t.newCallers(rig.ProxyOptions{})
		spent, calls := c.saturate("put", c.put)
		t.record(passthroughPuts, calls/spent.wall)
		t.record(passthroughPutCPU, spent.cpu/calls)
		spent, calls = c.saturate("get", c.get)
		t.record(passthroughGets, calls/spent.wall)
		t.record(passthroughGetCPU, spent.cpu/calls)
	},
}

var mirrorReadsScenario = scenario{
	name:     "mirror-reads",
	about:    "100 clients, each on its own connection and key, get linearizably with \"reads mirror\"",
	peers:    []peer{proxy, grpcProxy},
	measures: []measure{passthroughGets, mirrorGetCPU, mirrorGetLoad},
	run: func(t *trial) {
		c := t.newCallers(rig.ProxyOptions{Handler: "reads mirror"})
		spent, calls := c.saturate("get", c.get)
		t.record(passthroughGets, calls/spent.wall)
		t.record(mirrorGetCPU, spent.cpu/calls)
		t.record(mirrorGetLoad, spent.etcdCPU/calls)
	},
}

// callers are clients that each have a connection and a key.
type callers struct {
	trial   *trial
	ledger  *ledger
	span    time.Duration
	clients []*writer
	// versions counts each one's puts. A fresh key's version does too, which exposes a stale read.
	versions []int64
}

func (t *trial) newCallers(options rig.ProxyOptions) *callers {
	// Far more puts a second than one etcd can commit.
	const rateCeiling = 500_000
	t.serve(options)
	n, span := t.size(100), t.span(4*time.Second)
	c := &callers{trial: t, ledger: newLedger(workload{}, int(span.Seconds()*rateCeiling)), span: span, versions: make([]int64, n)}
	for range n {
		c.clients = append(c.clients, &writer{trial: t, ledger: c.ledger, kv: pb.NewKVClient(t.dial(t.addr))})
	}
	t.phase("connect", func(ctx context.Context) error { return inParallel(ctx, n, n, c.put) })
	return c
}

func (c *callers) put(ctx context.Context, i int) error {
	c.versions[i]++
	return c.clients[i].put(ctx, i)
}

func (c *callers) get(ctx context.Context, i int) error {
	key, _ := c.ledger.rangeOf(i)
	resp, err := c.clients[i].kv.Range(ctx, &pb.RangeRequest{Key: key})
	if err != nil {
		return fmt.Errorf("get: %w", err)
	}
	if len(resp.Kvs) != 1 || resp.Kvs[0].Version != c.versions[i] {
		c.trial.condemn(fmt.Errorf("a get of %q did not return its latest put", key))
	} else if _, err := c.ledger.check(i, resp.Kvs[0]); err != nil {
		c.trial.condemn(err)
	}
	c.trial.advance(1)
	return nil
}

// saturate is a phase in which each client makes one call after another.
func (c *callers) saturate(name string, call func(context.Context, int) error) (spent cost, calls float64) {
	var made atomic.Int64
	spent = c.trial.phase(name, func(ctx context.Context) error {
		end := time.Now().Add(c.span)
		return inParallel(ctx, len(c.clients), len(c.clients), func(ctx context.Context, i int) error {
			for time.Now().Before(end) {
				if err := call(ctx, i); err != nil {
					return err
				}
				made.Add(1)
			}
			return nil
		})
	})
	return spent, float64(made.Load())
}
