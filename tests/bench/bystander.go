package main

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// bystanderPause is the time between a bystander's puts, and so the shortest
// stall that is sure to be seen.
const bystanderPause = 20 * time.Millisecond

// A bystander is a live watcher, on a connection of its own, of a key in space 1
// that no load touches.
type bystander struct {
	*fleet
	writer *writer
	// worst is the longest that pingSteadily has seen from a put to its event.
	worst time.Duration
}

// newBystander prepares a bystander that can ping for so many time caps.
func (t *trial) newBystander(caps int) *bystander {
	const singlePings = 100
	l := newLedger(workload{space: 1}, caps*int(t.TimeCap/bystanderPause)+singlePings)
	// With auth on, space 1 is outside the tenant's prefix.
	root := pb.NewWatchClient(t.dial(t.addr, as(t.logins.root)))
	return &bystander{fleet: t.newFleetOn([]pb.WatchClient{root}, l, 1, 1), writer: t.newWriter(l)}
}

// ping puts the key and waits for the event. The peer then has every earlier
// revision too.
func (b *bystander) ping(ctx context.Context) error {
	if err := b.writer.put(ctx, 0); err != nil {
		return err
	}
	return b.drain(ctx)
}

// pingSteadily is a background. A ping that a cap cuts short counts for as long as
// it had waited.
func (b *bystander) pingSteadily(ctx context.Context, wanted func() bool) error {
	for {
		p := &b.ledger.puts[b.ledger.len()]
		err := b.ping(ctx)
		arrived := p.arrived.Load()
		if arrived == 0 {
			arrived = b.ledger.now()
		}
		b.worst = max(b.worst, time.Duration(arrived-p.sent.Load()))
		if err != nil || !wanted() {
			return err
		}
		if err := sleep(ctx, bystanderPause); err != nil {
			return err
		}
	}
}
