package main

import (
	"bytes"
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	listEtcdCPU = measure{Name: "etcd's CPU per list", Unit: inSeconds, Target: atMost(1.0/20, etcd)}
	listCPU     = measure{Name: "own CPU per list", Unit: inSeconds}
	listRate    = measure{Name: "lists", Unit: perSecond}
)

var listScenario = scenario{
	name:     "list",
	about:    "20 clients list 10,000 keys linearizably, 10 times each; the proxy has \"reads mirror\"",
	peers:    []peer{proxy, etcd},
	measures: []measure{listEtcdCPU, listCPU, listRate},
	run:      runList,
}

func runList(t *trial) {
	const clients, rounds = 20, 10
	t.serve(rig.ProxyOptions{Handler: "reads mirror"})
	keys := t.size(10_000)
	l := newLedger(workload{}, keys)
	w := t.newWriter(l)
	kvs := make([]pb.KVClient, clients)
	for i := range kvs {
		kvs[i] = pb.NewKVClient(t.dial(t.addr))
	}
	list := func(ctx context.Context, client int) error {
		resp, err := kvs[client].Range(ctx, &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
		if err != nil {
			return fmt.Errorf("list: %w", err)
		}
		if err := checkList(l, resp); err != nil {
			t.condemn(err)
		}
		t.advance(1)
		return nil
	}

	t.phase("write", func(ctx context.Context) error {
		if err := w.fill(ctx, 0, keys); err != nil {
			return err
		}
		return inParallel(ctx, clients, clients, list)
	})
	c := t.phase("list", func(ctx context.Context) error {
		return inParallel(ctx, clients, clients, func(ctx context.Context, client int) error {
			for range rounds {
				if err := list(ctx, client); err != nil {
					return err
				}
			}
			return nil
		})
	})
	lists := float64(t.progress.Load())
	t.record(listEtcdCPU, c.etcdCPU/lists)
	t.record(listCPU, c.cpu/lists)
	t.record(listRate, lists/c.wall)
}

// checkList verifies a list of a ledger that has put each of its keys once.
func checkList(l *ledger, resp *pb.RangeResponse) error {
	if len(resp.Kvs) != l.len() {
		return fmt.Errorf("a list has %d keys of %d", len(resp.Kvs), l.len())
	}
	for i, kv := range resp.Kvs {
		if _, err := l.identify(kv); err != nil {
			return err
		}
		if i > 0 && bytes.Compare(resp.Kvs[i-1].Key, kv.Key) >= 0 {
			return fmt.Errorf("a list has key %q twice or out of order", kv.Key)
		}
	}
	return nil
}
