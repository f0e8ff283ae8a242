package main

import (
	"context"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	bigListsServed = measure{Name: "lists served", Unit: asCount, Target: atLeast(1, etcd)}
	bigListsAdded  = measure{Name: "anonymous memory added", Unit: inBytes, Grows: true, Target: upTo(256 << 20)}
	bigListsTime   = measure{Name: "time for all", Unit: inSeconds, Grows: true}
)

// bigListsScenario takes the proxy's setting of "reads".
func bigListsScenario(name, reads string) scenario {
	return scenario{
		name:     name,
		about:    fmt.Sprintf("100 clients list 10 MB each at once; the proxy has \"max_in_flight_size 64MiB\" and \"reads %s\"", reads),
		peers:    []peer{proxy, etcd},
		measures: []measure{bigListsServed, bigListsAdded, bigListsTime},
		run:      func(t *trial) { runBigLists(t, reads) },
	}
}

func runBigLists(t *trial, reads string) {
	const keys, valueSize = 10_000, 1000
	t.serve(rig.ProxyOptions{Handler: "max_in_flight_size 64MiB\nreads " + reads})
	l := newLedger(workload{valueSize: valueSize}, keys)
	w := t.newWriter(l)
	kvs := make([]pb.KVClient, t.size(100))
	for i := range kvs {
		kvs[i] = pb.NewKVClient(t.dial(t.addr))
	}
	everything := []byte{0}
	eachClient := func(ctx context.Context, do func(context.Context, pb.KVClient) error) error {
		return inParallel(ctx, len(kvs), len(kvs), func(ctx context.Context, i int) error { return do(ctx, kvs[i]) })
	}

	before := t.phase("write", func(ctx context.Context) error {
		if err := w.fill(ctx, 0, keys); err != nil {
			return err
		}
		// This connects each client, and waits for a mirror to have the keys.
		return eachClient(ctx, func(ctx context.Context, kv pb.KVClient) error {
			_, err := kv.Range(ctx, &pb.RangeRequest{Key: everything, RangeEnd: everything, CountOnly: true})
			return err
		})
	})
	c := t.phase("list", func(ctx context.Context) error {
		return eachClient(ctx, func(ctx context.Context, kv pb.KVClient) error {
			resp, err := kv.Range(ctx, &pb.RangeRequest{Key: everything, RangeEnd: everything})
			if status.Code(err) == codes.ResourceExhausted {
				return nil // A refusal shows in the count.
			} else if err != nil {
				return fmt.Errorf("list: %w", err)
			}
			if err := checkList(l, resp); err != nil {
				t.condemn(err)
			}
			t.advance(1)
			return nil
		})
	})
	t.record(bigListsServed, float64(t.progress.Load()))
	t.record(bigListsAdded, c.peakAnon-before.end.anon)
	t.record(bigListsTime, c.wall)
}
