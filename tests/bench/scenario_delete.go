package main

import (
	"bytes"
	"context"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	deleteCPU   = measure{Name: "CPU", Unit: inSeconds, Grows: true, Target: atMost(0.5, etcd)}
	deleteStall = measure{Name: "live watcher's worst delay", Unit: inSeconds, Grows: true, Target: atMost(1, etcd)}
	deleteCall  = measure{Name: "etcd's reply to the delete", Unit: inSeconds, Grows: true}
	deleteTime  = measure{Name: "delete to the last event", Unit: inSeconds, Grows: true}
)

func deleteScenario(name, about string, keys, ranges int) scenario {
	return scenario{
		name:     name,
		about:    about,
		peers:    []peer{proxy, etcd},
		measures: []measure{deleteCPU, deleteStall, deleteCall, deleteTime},
		run:      func(t *trial) { runDelete(t, t.size(keys), ranges) },
	}
}

// runDelete gives each range a connection. Each holds the one before, and the
// innermost holds all the keys.
func runDelete(t *trial, keys, ranges int) {
	t.serve(rig.ProxyOptions{})
	l := newLedger(workload{}, keys+1)
	w, live := t.newWriter(l), t.newBystander(1)
	watches := make([]pb.Watch_WatchClient, ranges)
	write := func(ctx context.Context) error { return w.fill(ctx, 0, keys) }
	watch := func(ctx context.Context) (err error) {
		key, end := l.everything()
		for i := range watches {
			create := &pb.WatchCreateRequest{Key: key, RangeEnd: end, PrevKv: true}
			if watches[i], err = openWatch(ctx, pb.NewWatchClient(t.dial(t.addr)), create); err != nil {
				return err
			}
			end = append(end, '0')
		}
		return nil
	}
	t.phase("write", func(ctx context.Context) error { return inOrder(ctx, live.create, write, live.ping, watch, t.quiesce) })

	// expect checks the next response of every watch. One revision is one response.
	expect := func(ctx context.Context, check func([]*mvccpb.Event) error) error {
		return inParallel(ctx, ranges, ranges, func(_ context.Context, i int) error {
			resp, err := watches[i].Recv()
			if err != nil {
				return fmt.Errorf("a watch stream ended: %w", err)
			}
			if resp.Canceled {
				return fmt.Errorf("a watch was cancelled: reason %q, compact revision %d", resp.CancelReason, resp.CompactRevision)
			}
			if err := check(resp.Events); err != nil {
				t.condemn(fmt.Errorf("range %d: %w", i, err))
			}
			t.advance(len(resp.Events))
			return nil
		})
	}
	remove := func(ctx context.Context) error {
		start := time.Now()
		rev, err := w.deleteAll(ctx)
		if err != nil {
			return err
		}
		t.record(deleteCall, time.Since(start).Seconds())
		err = expect(ctx, func(events []*mvccpb.Event) error { return checkDeletes(l, rev, events) })
		t.record(deleteTime, time.Since(start).Seconds())
		if err != nil {
			return err
		}
		// What the peer does after the last event is part of the cost.
		return t.quiesce(ctx)
	}
	c := t.phase("delete", func(ctx context.Context) error { return t.capIfOverloaded(alongside(ctx, remove, live.pingSteadily)) })
	t.record(deleteCPU, c.cpu)
	t.record(deleteStall, live.worst.Seconds())

	t.phase("check", func(ctx context.Context) error {
		if err := w.put(ctx, keys); err != nil {
			return err
		}
		return expect(ctx, func(events []*mvccpb.Event) error {
			if len(events) != 1 {
				return fmt.Errorf("%d events for one put", len(events))
			}
			_, err := l.check(keys, events[0].Kv)
			return err
		})
	})
}

// checkDeletes verifies the deletion, at rev, of a ledger that has put each of
// its keys once.
func checkDeletes(l *ledger, rev int64, events []*mvccpb.Event) error {
	if len(events) != l.len() {
		return fmt.Errorf("%d events for a delete of %d keys", len(events), l.len())
	}
	for i, event := range events {
		key := event.Kv.GetKey()
		if event.Type != mvccpb.Event_DELETE || event.Kv.GetModRevision() != rev {
			return fmt.Errorf("key %q has a %v at revision %d, for a delete at %d", key, event.Type, event.Kv.GetModRevision(), rev)
		}
		if !bytes.Equal(event.PrevKv.GetKey(), key) {
			return fmt.Errorf("key %q lacks its previous value", key)
		}
		if _, err := l.identify(event.PrevKv); err != nil {
			return err
		}
		if i > 0 && bytes.Compare(events[i-1].Kv.Key, key) >= 0 {
			return fmt.Errorf("key %q was deleted twice or out of order", key)
		}
	}
	return nil
}
