package hub

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

func numbered(i int) []byte { return fmt.Appendf(nil, "k/%06d", i) }

// allNumbered watches every key that numbered makes.
func allNumbered(flags wire.Flags) wire.Create {
	return wire.Create{Key: []byte("k/"), End: []byte("k0"), Flags: flags}
}

// putNumbered puts n keys in one revision.
func (w *world) putNumbered(n int) {
	w.Commit(func(txn mvcc.TxnWrite) {
		for i := range n {
			txn.Put(numbered(i), nil, lease.NoLease)
		}
	})
	w.Follow()
}

func (w *world) deleteNumbered() int64 {
	w.Commit(func(txn mvcc.TxnWrite) { txn.DeleteRange([]byte("k/"), []byte("k0")) })
	w.Follow()
	return w.Store.Rev()
}

// discard reads all that waits, without decoding it.
func (p *puppet) discard() {
	for b := p.conn.Take(nil); b != nil; {
		b = p.conn.Take(b)
	}
}

// pinned returns the revisions that the stream's queue keeps in memory.
func (p *puppet) pinned() (revisions []*wire.Revision) {
	for b := p.first; b != nil; b = b.next {
		for _, e := range b.entries {
			if r := e.Payload.Pins(); r != nil {
				revisions = append(revisions, r)
			}
		}
	}
	return revisions
}

func TestAStreamReplaysAgainAfterAReplacementInMidPage(t *testing.T) {
	w := newWorld(t, 1)
	c := w.connect()
	first := w.putMany("k", 4) - 3
	c.watch(wire.Create{Key: []byte("k"), Start: first, Flags: wire.PrevKV})
	for !c.replayed[index.Short] {
		require.True(t, w.step(c.shard))
	}
	w.hub.Replace(7)
	w.Seed(0)
	c.drain()

	c.watch(wire.Create{Key: []byte("k"), Start: w.Put("k", 0)})
	c.drain()
	w.catchUp()
	require.Len(t, c.drain(), 1)
}

func TestAStreamResumesAgainAfterAReplacementInMidRelease(t *testing.T) {
	w := newWorld(t, 1)
	crowd, c := w.connect(), w.connect()
	stall := func() {
		c.watch(wire.Create{Key: []byte("k")})
		w.Put("k", bufferLimit)
		w.Put("k", 0)
	}
	for range realSizes.step {
		crowd.watch(wire.Create{Key: []byte("k")})
	}
	stall()
	crowd.discard()
	c.drain()
	for len(c.shard.ride(index.Short).releasing) == 0 {
		require.True(t, w.step(c.shard))
	}
	w.hub.Replace(7)
	w.Seed(0)
	c.drain()

	stall()
	c.drain()
	w.catchUp()
	require.Zero(t, c.behind)
}

func TestARevisionThatAFilterHidesIsNothingToItsWatch(t *testing.T) {
	for _, keys := range []int{1, 2, 3000} {
		w := newWorld(t, 1)
		w.putNumbered(keys)
		c := w.connect()
		c.watch(allNumbered(wire.NoDelete | wire.PrevKV | wire.Notify))
		c.drain()
		w.deleteNumbered()
		require.Zero(t, c.pending)
		require.Zero(t, c.behind)
		c.do(func() { c.progress.notifying = true })
		require.Len(t, c.drain(), 1, "it is still quiet, and so notified")
		c.Close()
	}
}

func TestStreamsThatDoNotReadHoldALargeRevisionOnceOrNotAtAll(t *testing.T) {
	const keys = 2000
	w := newWorld(t, 2)
	w.putNumbered(keys)
	rev := w.deleteNumbered()
	w.hub.ring.clear()
	held := map[*wire.Revision]bool{}
	for range 6 {
		few, many := w.connect(), w.connect()
		w.connect() // The next two get the other shards.
		few.watch(wire.Create{Key: numbered(0), End: numbered(2), Start: rev})
		many.watch(wire.Create{Key: numbered(0), End: numbered(keys / 2), Start: rev})
		w.catchUp()
		require.Empty(t, few.pinned())
		require.Len(t, many.pinned(), 1)
		held[many.pinned()[0]] = true
	}
	require.Len(t, held, 1)
}

func TestALargeDeleteUnderPrevKVKeepsNoOtherWatchFromCatchingUp(t *testing.T) {
	keys := 8 * realSizes.previous
	for _, live := range []bool{true, false} {
		w := newWorld(t, 1)
		w.putNumbered(keys)
		c, bystander := w.connect(), w.connect()
		create := allNumbered(wire.PrevKV)
		if live {
			c.watch(create)
		}
		if create.Start = w.deleteNumbered(); !live {
			c.watch(create)
		}
		bystander.watch(wire.Create{Key: []byte("b"), Start: w.Put("b", 0)})
		for bystander.behind > 0 {
			require.True(t, w.step(c.shard))
		}
		require.Empty(t, c.pinned(), "the bystander came first")
		w.catchUp()
		got := c.drain()
		require.Len(t, got[len(got)-1].Events, keys)
	}
}

func TestOnePreviousValueServesAnyNumberOfRanges(t *testing.T) {
	w := newWorld(t, 1)
	w.Put("k", 1)
	c := w.connect()
	for i := range 2 * realSizes.previous {
		c.watch(wire.Create{Key: []byte("a"), End: fmt.Append(nil, "z", i), Flags: wire.PrevKV})
	}
	w.Put("k", 0)
	require.Zero(t, c.behind)
}

func TestAHotWatchDoesNotStarveAnotherOnASlowStream(t *testing.T) {
	for _, nearTurn := range []bool{true, false} {
		w := newWorld(t, 1)
		old := w.Put("old", 0)
		w.putMany("other", nearHead+1024)
		c := w.connect()
		c.shard.ride(index.Short).nearTurn = nearTurn
		c.watch(wire.Create{Key: []byte("hot"), ID: 1})
		w.Put("hot", bufferLimit)
		c.watch(wire.Create{Key: []byte("old"), Start: old, ID: 2})
		served := false
		for range 4 {
			w.catchUp()
			w.Put("hot", bufferLimit)
			w.Put("hot", bufferLimit)
			for _, resp := range c.drain() {
				served = served || resp.WatchId == 2 && len(resp.Events) > 0
			}
		}
		require.True(t, served)
	}
}

func TestAClosedStreamNoLongerAwaitsProgress(t *testing.T) {
	w := newWorld(t, 1)
	w.Floor.Store(50)
	c := w.connect()
	c.watch(wire.Create{Key: []byte("k")})
	c.do(c.requestProgress)
	c.drain()
	require.Len(t, c.shard.awaiting, 1)
	c.Close()
	require.Empty(t, c.shard.awaiting)
}

func TestAWreckEndsTheWaitOfAStreamThatIsClosing(t *testing.T) {
	w := newWorld(t, 1)
	c := w.connect()
	c.watch(wire.Create{Key: []byte("k")})
	synctest.Test(t, func(t *testing.T) {
		closed := false
		go func() { c.Close(); closed = true }()
		synctest.Wait()
		require.False(t, closed, "its acknowledgement is not sent")
		w.hub.Wreck(errors.New("wrecked"))
		synctest.Wait()
		require.True(t, closed)
	})
}
