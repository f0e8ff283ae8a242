package hub

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/index"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

func TestEndedWatchesGiveBackAllTheyWereCharged(t *testing.T) {
	w := newWorld(t, 1)
	c := w.connect()
	for size := bytesPerCharge - 2; size <= bytesPerCharge+1; size++ {
		for _, end := range []string{"", "\x00", "z"} {
			c.watch(wire.Create{Key: bytes.Repeat([]byte("k"), size), End: []byte(end), ID: 1})
			require.Positive(t, w.used.Load())
			c.do(func() { c.cancel(1) })
			require.Zero(t, w.used.Load(), "a key of %d bytes, with the end %q", size, end)
		}
	}
}

func TestStalledStreamHoldsABoundedQueueAndDelaysNobody(t *testing.T) {
	const size, writes = bufferLimit / 8, 60
	w := newWorld(t, 1)
	stalled, reading := w.connect(), w.connect()
	stalled.watch(wire.Create{Key: []byte("k")})
	reading.watch(wire.Create{Key: []byte("k")})
	reading.drain()
	for range writes {
		rev := w.Put("k", size)
		require.Equal(t, rev, reading.drain()[0].Events[0].Kv.ModRevision)
		w.catchUp()
		require.Less(t, stalled.pending, bufferLimit+2*size)
	}

	var version int64
	for stalled.woken.Load() {
		for _, resp := range stalled.drain() {
			for _, ev := range resp.Events {
				version++
				require.Equal(t, version, ev.Kv.Version)
			}
		}
		w.catchUp()
	}
	require.EqualValues(t, writes, version)
}

// putMany makes n revisions, and returns the last.
func (w *world) putMany(key string, n int) (rev int64) {
	for range n {
		rev = w.Put(key, 0)
	}
	return rev
}

func TestRecentWatchCatchesUpBeforeADistantOne(t *testing.T) {
	w := newWorld(t, 1)
	rev := w.putMany("k", 2*nearHead)
	distant, recent := w.connect(), w.connect()
	distant.watch(wire.Create{Key: []byte("a"), End: []byte("z"), Start: 1})
	for range 4 {
		w.step(distant.shard)
	}
	recent.watch(wire.Create{Key: []byte("k"), Start: rev})
	for range 2 {
		w.step(recent.shard)
	}
	require.Zero(t, recent.behind)
	require.EqualValues(t, 1, distant.behind)
}

func TestWatchesFromAnywhereShareOneSweep(t *testing.T) {
	w := newWorld(t, 1)
	last := w.putMany("other", 3*nearHead)
	stepsFor := func(watches int64) int {
		for i := range watches {
			w.connect().watch(wire.Create{Key: fmt.Append(nil, "quiet/", i), Start: 1 + last*i/watches})
		}
		defer func() { require.Zero(t, w.hub.Stats().CatchingUp) }()
		return w.catchUp()
	}
	alone := stepsFor(1)
	require.Less(t, stepsFor(500), 2*alone)
}

func TestADistantReplayThatFillsItsStreamLosesNothing(t *testing.T) {
	w := newWorld(t, 1)
	var want []int64
	for range 3 {
		for range 6 {
			want = append(want, w.Put("k", bufferLimit/4))
		}
		w.putMany("other", 2*nearHead+1)
	}
	c := w.connect()
	c.watch(wire.Create{Key: []byte("k"), Start: 1})
	var got []int64
	for c.behind > 0 {
		require.Positive(t, w.catchUp())
		for _, resp := range c.drain() {
			for _, ev := range resp.Events {
				got = append(got, ev.Kv.ModRevision)
			}
		}
	}
	require.Equal(t, want, got)
}

func TestAStalledWatchIsInNobodysWay(t *testing.T) {
	w := newWorld(t, 1)
	stalled, replaying := w.connect(), w.connect()
	stalled.watch(wire.Create{Key: []byte("k")})
	w.Put("k", bufferLimit)
	from := w.putMany("k", 3)
	require.Zero(t, w.catchUp())
	replaying.watch(wire.Create{Key: []byte("k"), Start: from})
	w.catchUp()
	require.Zero(t, replaying.behind)
	require.Equal(t, 1, stalled.shard.index.Count(index.Aside))
}

func TestALargeRevisionIsSharedAndItsPreviousValuesHoldNobodyUp(t *testing.T) {
	const keys, nested = 3072, 5
	w := newWorld(t, 1)
	key := func(i int) []byte { return fmt.Appendf(nil, "k/%05d", i) }
	w.Commit(func(txn mvcc.TxnWrite) {
		for i := range keys {
			txn.Put(key(i), make([]byte, 512), lease.NoLease)
		}
	})
	w.Follow()
	c, bystander := w.connect(), w.connect()
	for i := range nested {
		c.watch(wire.Create{Key: key(i), End: key(keys), Flags: wire.PrevKV})
	}
	bystander.watch(wire.Create{Key: []byte("b")})
	c.drain()
	bystander.drain()
	w.Commit(func(txn mvcc.TxnWrite) { txn.DeleteRange(key(0), key(keys)) })
	w.Follow()
	w.Put("b", 0)
	require.Len(t, bystander.drain(), 1)
	require.EqualValues(t, nested, c.behind)

	w.catchUp()
	require.Zero(t, c.behind)
	require.Less(t, c.pending, keys*1024, "the revision is held once")
	got := c.drain()
	require.Len(t, got, nested)
	for _, resp := range got {
		require.Len(t, resp.Events, keys-int(resp.WatchId))
		require.Len(t, resp.Events[len(resp.Events)-1].PrevKv.Value, 512)
	}
}

func TestCompactionSparesOnlyAWatchWhoseKeyIsKnownToBeUnchanged(t *testing.T) {
	w := newWorld(t, 1)
	w.Put("quiet", 0)
	start := w.Put("changed", 0) + 1
	w.Put("changed", 0)
	rev := w.putMany("other", 3)
	c := w.connect()
	for _, create := range []wire.Create{{Key: []byte("quiet")}, {Key: []byte("changed")}, {Key: []byte("absent")}, {Key: []byte("q"), End: []byte("r")}} {
		create.Start = start
		c.watch(create)
	}
	c.drain()
	w.Compact(rev)
	w.catchUp()
	var cancelled []int64
	for _, resp := range c.drain() {
		require.Equal(t, rev, resp.CompactRevision)
		cancelled = append(cancelled, resp.WatchId)
	}
	require.ElementsMatch(t, []int64{1, 2, 3}, cancelled)
	rev = w.Put("quiet", 0)
	require.Equal(t, []int64{rev}, revisionsOf(t, c.drain()))

	t.Log("a watch that asks for compacted history is cancelled, as on etcd")
	w.Compact(w.putMany("other", 3))
	c.watch(wire.Create{Key: []byte("quiet"), Start: rev + 1})
	require.NotZero(t, c.drain()[1].CompactRevision)

	t.Log("so is one whose history may not be the new store's")
	for range 3 {
		w.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("other"), nil, lease.NoLease) })
	}
	w.Seed(w.Etcd.Rev())
	w.catchUp()
	require.NotZero(t, c.drain()[0].CompactRevision)
}

func TestReplayCutShortByTheStoreDoesNotClaimThePresent(t *testing.T) {
	w := newWorld(t, 1)
	first := w.Put("k", 0)
	w.Put("k", 0)
	c := w.connect()
	c.watch(wire.Create{Key: []byte("k"), Start: first, Flags: wire.PrevKV})
	c.drain()
	// The first put has no previous value to read, so only the second fails.
	require.NoError(t, w.Store.Close())
	w.catchUp()
	c.Flush()
	require.Equal(t, []int64{first}, revisionsOf(t, c.drain()))

	w.Seed(0)
	w.catchUp()
	require.Equal(t, first, c.drain()[0].Events[0].PrevKv.ModRevision)
}

func TestReplacedHistoryCancelsEveryWatch(t *testing.T) {
	w := newWorld(t, 1)
	w.Put("k", 0)
	w.Floor.Store(50)
	c := w.connect()
	for _, start := range []int64{0, 1, 100} {
		c.watch(wire.Create{Key: []byte("k"), Start: start})
	}
	c.do(c.requestProgress)
	c.drain()

	w.hub.Replace(7)
	notices := c.drain()
	require.Len(t, notices, 3)
	for _, resp := range notices {
		require.True(t, resp.Canceled)
		require.EqualValues(t, 7, resp.CompactRevision)
	}

	w.Floor.Store(0)
	w.Seed(0)
	rev := w.Put("k", 0)
	w.catchUp()
	require.Empty(t, c.drain())
	c.watch(wire.Create{Key: []byte("k")})
	c.do(c.requestProgress)
	after := c.drain()
	require.Len(t, after, 2, "the old history's revisions must not hold back progress")
	require.Equal(t, rev, after[1].Header.Revision)
	c.Close()
	w.requireEmpty()
}

func TestLastingFaultEndsAndRefusesStreams(t *testing.T) {
	w := newWorld(t, 1)
	c := w.connect()
	w.hub.Suspend(nil)
	require.NoError(t, c.aborted)
	w.hub.Suspend(errors.New("the disk is full"))
	require.Equal(t, codes.Unavailable, status.Code(c.aborted))
	_, err := c.conn.Open(c, Options{})
	require.ErrorContains(t, err, "the disk is full")
	w.Seed(0)
	w.connect()
}

func TestProgressWaitsForTheFloorAndForCatchUp(t *testing.T) {
	w := newWorld(t, 1)
	c := w.connect()
	c.watch(wire.Create{Key: []byte("k"), Start: w.Put("k", 0)})
	c.drain()
	w.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("other"), nil, lease.NoLease) })
	w.Floor.Store(w.Etcd.Rev())
	c.do(c.requestProgress)
	require.Empty(t, c.drain())
	w.Follow()
	require.Empty(t, c.drain())

	w.catchUp()
	got := c.drain()
	require.Len(t, got, 2)
	require.Len(t, got[0].Events, 1)
	require.EqualValues(t, clientv3.InvalidWatchID, got[1].WatchId)
	require.Equal(t, w.Etcd.Rev(), got[1].Header.Revision)
}

func TestHeldProgressRequestSurvivesAWatchFromTheNextRevision(t *testing.T) {
	w := newWorld(t, 1)
	c := w.connect()
	c.watch(wire.Create{Key: []byte("k")})
	w.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("other"), nil, lease.NoLease) })
	rev := w.Etcd.Rev()
	w.Floor.Store(rev)
	c.do(c.requestProgress)
	c.watch(wire.Create{Key: []byte("k"), Start: rev + 1})
	c.do(c.requestProgress) // etcd answers the first request, and drops this one.
	c.drain()

	w.Follow()
	got := c.drain()
	require.Len(t, got, 1)
	require.Equal(t, rev, got[0].Header.Revision)
}

func TestBookmarkIsSentOnlyWhenTrue(t *testing.T) {
	w := newWorld(t, 1)
	rev := w.Put("k", 0)
	for start, sent := range map[int64]bool{0: true, rev: false, rev + 1: true, rev + 2: false} {
		c := w.connect()
		c.watch(wire.Create{Key: []byte("k"), Start: start})
		c.drain()
		c.Bookmark()
		c.Flush()
		require.Equal(t, sent, len(c.drain()) == 1, "a watch from revision %d", start)
	}
}

// The real loops and real writers run here, so a lost wake-up hangs and a
// goroutine left over fails TestMain.
func TestResumeStormUnderWritesLosesNothing(t *testing.T) {
	const streams, watches, writes = 3, 4200, 20
	w := newWorld(t, 2)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() { w.hub.Run(ctx) })
	write := func() {
		for i := range writes {
			w.Put(fmt.Sprint(i%2), 0)
		}
	}
	write()

	var clients []*puppet
	for range streams {
		c, bell := &puppet{t: t}, wake.NewBell()
		var err error
		c.Stream, err = w.hub.Connect(func() { c.woken.Store(true); bell.Ring() }).Open(c, Options{Limits: Limits{Used: &w.used}})
		require.NoError(t, err)
		clients = append(clients, c)
		wg.Go(func() {
			var versions [watches]int64
			for told := false; !told && bell.Wait(ctx, time.Minute); {
				for _, resp := range c.drain() {
					told = resp.WatchId == clientv3.InvalidWatchID
					for _, ev := range resp.Events {
						if versions[resp.WatchId]++; versions[resp.WatchId] != ev.Kv.Version {
							t.Errorf("watch %d got version %d as its event %d", resp.WatchId, ev.Kv.Version, versions[resp.WatchId])
						}
					}
				}
			}
			assert.EqualValues(t, writes, slices.Min(versions[:]))
		})
		for n := range watches {
			_, _, err := c.Create(ctx, &wire.Create{Key: fmt.Append(nil, n%2), Start: 1})
			require.NoError(t, err)
		}
		c.Flush()
	}
	write()
	for _, c := range clients {
		require.NoError(t, c.RequestProgress(ctx))
		require.NoError(t, c.changed.Until(ctx, func() (answered bool) {
			c.do(func() { answered = c.progress.asked == 0 })
			return answered
		}))
		c.Close()
	}
	w.requireEmpty()
}
