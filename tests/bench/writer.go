package main

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	// maxTxnOps is etcd's default limit.
	maxTxnOps = 128
	// maxPacedPuts bounds the generator when a server stops answering.
	maxPacedPuts = 1000
	// historyWriters is enough for a flood to make revisions as fast as etcd can.
	historyWriters = 100
)

// dial returns a connection that, like etcd's client, takes replies of any size.
func (t *trial) dial(addr string, options ...grpc.DialOption) *grpc.ClientConn {
	options = append(options, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))
	if t.tls != nil && (addr == t.addr || t.peer == etcd) {
		options = append(options, grpc.WithTransportCredentials(credentials.NewTLS(t.tls)))
	}
	return rig.Conn(t, addr, options...)
}

// A writer makes the puts of a ledger.
type writer struct {
	trial  *trial
	ledger *ledger
	kv     pb.KVClient
}

// newWriter writes straight to etcd, whichever peer is measured, so that a
// proxy's figures are those of its watches alone.
func (t *trial) newWriter(l *ledger) *writer {
	conn := t.dial(t.etcd.Addr, as(t.logins.root))
	conn.Connect()
	return &writer{trial: t, ledger: l, kv: pb.NewKVClient(conn)}
}

func (w *writer) put(ctx context.Context, topic int) error {
	seq, key, value, err := w.ledger.issue(topic)
	if err != nil {
		return err
	}
	resp, err := w.kv.Put(ctx, &pb.PutRequest{Key: key, Value: value})
	if err != nil {
		return fmt.Errorf("put: %w", err)
	}
	w.settle(seq, resp.GetHeader())
	return nil
}

func (w *writer) settle(seq int, header *pb.ResponseHeader) {
	if err := w.ledger.settle(seq, header.GetRevision()); err != nil {
		w.trial.condemn(err)
	}
	w.trial.advance(1)
}

// spread maps consecutive numbers all over the first topics, and to each of
// them once before any comes up again.
func spread(i, topics int) int {
	const prime = 2_147_483_647
	return int(int64(i) * prime % int64(topics))
}

// pace makes n puts at a fixed rate, over the first topics. It does not wait
// for replies, so a slow server does not lighten its own load.
func (w *writer) pace(ctx context.Context, n, rate, topics int) error {
	return w.paceWhile(ctx, rate, topics, func(made int) bool { return made < n })
}

// steadily is pace as a background load.
func (w *writer) steadily(rate, topics int) background {
	return func(ctx context.Context, wanted func() bool) error {
		return w.paceWhile(ctx, rate, topics, func(int) bool { return wanted() })
	}
}

func (w *writer) paceWhile(ctx context.Context, rate, topics int, more func(made int) bool) error {
	puts, putCtx := errgroup.WithContext(ctx)
	puts.SetLimit(maxPacedPuts)
	start := time.Now()
	for i := 0; more(i) && putCtx.Err() == nil; i++ {
		time.Sleep(time.Until(start.Add(time.Duration(i) * time.Second / time.Duration(rate))))
		puts.Go(func() error { return w.put(putCtx, spread(i, topics)) })
	}
	if err := puts.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

// flood makes n puts, one revision each, as fast as the given number of
// concurrent writers can.
func (w *writer) flood(ctx context.Context, n, writers, topics int) error {
	return inParallel(ctx, n, writers, func(ctx context.Context, i int) error {
		return w.put(ctx, spread(i, topics))
	})
}

// fill puts once on each topic in [from, to), in the largest transactions that
// etcd allows.
func (w *writer) fill(ctx context.Context, from, to int) error {
	const writers = 8
	txns := (to - from + maxTxnOps - 1) / maxTxnOps
	return inParallel(ctx, txns, writers, func(ctx context.Context, i int) error {
		first := from + i*maxTxnOps
		return w.putAll(ctx, first, min(first+maxTxnOps, to))
	})
}

func (w *writer) putAll(ctx context.Context, from, to int) error {
	var txn pb.TxnRequest
	var seqs []int
	for topic := from; topic < to; topic++ {
		seq, key, value, err := w.ledger.issue(topic)
		if err != nil {
			return err
		}
		seqs = append(seqs, seq)
		op := &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: key, Value: value}}
		txn.Success = append(txn.Success, &pb.RequestOp{Request: op})
	}
	resp, err := w.kv.Txn(ctx, &txn)
	if err != nil {
		return fmt.Errorf("transaction: %w", err)
	}
	for _, seq := range seqs {
		w.settle(seq, resp.GetHeader())
	}
	return nil
}

// head returns etcd's current revision.
func (w *writer) head(ctx context.Context) (int64, error) {
	resp, err := w.kv.Range(ctx, &pb.RangeRequest{Key: []byte{0}, CountOnly: true})
	if err != nil {
		return 0, fmt.Errorf("reading the revision: %w", err)
	}
	return resp.GetHeader().GetRevision(), nil
}

// deleteAll deletes the ledger's keys in one revision, and returns that.
func (w *writer) deleteAll(ctx context.Context) (int64, error) {
	key, end := w.ledger.everything()
	resp, err := w.kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: key, RangeEnd: end})
	if err != nil {
		return 0, fmt.Errorf("delete: %w", err)
	}
	return resp.GetHeader().GetRevision(), nil
}

// inParallel calls do for each i below n, and stops at the first error.
func inParallel(ctx context.Context, n, workers int, do func(ctx context.Context, i int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range min(n, workers) {
		group.Go(func() error {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				if err := do(ctx, i); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
