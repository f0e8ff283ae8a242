package faults

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	// prefix holds all that a writer writes, and is what a follower watches.
	prefix = "/k/"
	// patience bounds a call that is expected to return.
	patience = 30 * time.Second
	// writeGap paces a writer, and maxWrites ends one that is never stopped.
	writeGap  = 10 * time.Millisecond
	maxWrites = 20_000
)

// A writer makes puts, deletes and transactions, and carries on through errors.
// What it wrote is read back from etcd, so a write whose fate is unknown is fine.
type writer struct {
	t            *testing.T
	acknowledged atomic.Int64
	stop         func()
}

func write(t *testing.T, client *clientv3.Client) *writer {
	stopping, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	w := &writer{t: t, stop: func() { stop(); running.Wait() }}
	t.Cleanup(w.stop)
	running.Go(func() {
		for i := 0; i < maxWrites && stopping.Err() == nil; i++ {
			// A write in flight is not cancelled, or it could land after stop.
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
			if _, err := client.Txn(ctx).Then(operations(i)...).Commit(); err == nil {
				w.acknowledged.Add(1)
			}
			cancel()
			time.Sleep(writeGap)
		}
	})
	w.advance()
	return w
}

func operations(i int) []clientv3.Op {
	key := func(n int) string { return fmt.Sprintf("%s%d", prefix, n%7) }
	put := clientv3.OpPut(key(i), rand.Text())
	if i%3 == 0 {
		return []clientv3.Op{clientv3.OpDelete(key(i + 6)), put, clientv3.OpPut(key(i+3), rand.Text())}
	}
	return []clientv3.Op{put}
}

// advance waits until ten more writes have been acknowledged.
func (w *writer) advance() {
	w.t.Helper()
	target := w.acknowledged.Load() + 10
	rig.Eventually(w.t, "writes to be acknowledged", func() bool { return w.acknowledged.Load() >= target })
}

// fill makes n puts of size bytes under prefix, and returns the last revision.
func fill(t *testing.T, client *clientv3.Client, n, size int) (rev int64) {
	t.Helper()
	for i := range n {
		resp, err := client.Put(rig.Bounded(t), fmt.Sprintf("%sfill/%d", prefix, i%5), rand.Text()+strings.Repeat("x", size))
		require.NoError(t, err)
		rev = resp.Header.Revision
	}
	return rev
}
