package watchproxy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestEndedWatchesGiveBackAllTheyWereCharged(t *testing.T) {
	w := newWorld(t)
	c := w.connect()
	for size := bytesPerCharge - 2; size <= bytesPerCharge+1; size++ {
		for _, end := range []string{"", "\x00", "z"} {
			c.watch(create{key: bytes.Repeat([]byte("k"), size), end: []byte(end), id: 1})
			require.Positive(t, w.used.Load())
			c.do(func() { c.cancel(1) })
			require.Zero(t, w.used.Load(), "a key of %d bytes, with the end %q", size, end)
		}
	}
}

func TestStalledStreamHoldsABoundedQueueAndDelaysNobody(t *testing.T) {
	const size, writes = bufferLimit / 8, 60
	w := newWorld(t)
	stalled, reading := w.connect(), w.connect()
	stalled.watch(create{key: []byte("k")})
	reading.watch(create{key: []byte("k")})
	reading.drain()
	for range writes {
		rev := w.put("k", size)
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

func TestRecentWatchCatchesUpBeforeADistantOne(t *testing.T) {
	w := newWorld(t)
	var rev int64
	for range 4 * stepRevisions {
		rev = w.put("k", 0)
	}
	distant, recent := w.connect(), w.connect()
	distant.watch(create{key: []byte("k"), start: 1})
	recent.watch(create{key: []byte("k"), start: rev})
	w.hub.admit()
	for range 2 {
		require.True(t, w.hub.step(&w.page))
	}
	require.Zero(t, recent.behind)
	require.EqualValues(t, 1, distant.behind)
}

func TestReplayCutShortByTheStoreDoesNotClaimThePresent(t *testing.T) {
	w := newWorld(t)
	first := w.put("k", 0)
	w.put("k", 0)
	c := w.connect()
	c.watch(create{key: []byte("k"), start: first, flags: flagPrevKV})
	c.drain()
	w.hub.admit()
	store, from, to := w.hub.plan()
	require.NoError(t, store.ReadPage(&w.page, from, to))
	// The first put has no previous value to read, so only the second fails.
	require.NoError(t, store.Close())
	w.hub.offer(store, &w.page, from)
	partial := c.drain()
	require.Len(t, partial[0].Events, 1)
	require.Equal(t, first, partial[0].Header.Revision)

	w.hub.Suspend(nil)
	w.seed(0)
	w.catchUp()
	require.Equal(t, first, c.drain()[0].Events[0].PrevKv.ModRevision)
}

func TestReplacedHistoryCancelsEveryWatch(t *testing.T) {
	w := newWorld(t)
	w.put("k", 0)
	w.floor.Store(50)
	c := w.connect()
	for _, start := range []int64{0, 1, 100} {
		c.watch(create{key: []byte("k"), start: start})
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
	require.Empty(t, w.hub.awaiting)

	w.floor.Store(0)
	w.seed(0)
	rev := w.put("k", 0)
	w.catchUp()
	require.Empty(t, c.drain())
	c.watch(create{key: []byte("k")})
	c.do(c.requestProgress)
	after := c.drain()
	require.Len(t, after, 2, "the old history's revisions must not hold back progress")
	require.Equal(t, rev, after[1].Header.Revision)
	c.close()
	w.requireEmpty()
}

func TestLastingFaultEndsAndRefusesStreams(t *testing.T) {
	w := newWorld(t)
	c := w.connect()
	w.hub.Suspend(nil)
	require.NoError(t, c.aborted)
	w.hub.Suspend(errors.New("the disk is full"))
	require.Equal(t, codes.Unavailable, status.Code(c.aborted))
	require.ErrorContains(t, w.hub.open(new(stream)), "the disk is full")
	w.seed(0)
	require.NoError(t, w.hub.open(new(stream)))
}

func TestProgressWaitsForTheFloorAndForCatchUp(t *testing.T) {
	w := newWorld(t)
	c := w.connect()
	c.watch(create{key: []byte("k"), start: w.put("k", 0)})
	c.drain()
	w.commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("other"), nil, lease.NoLease) })
	w.floor.Store(w.etcd.Rev())
	c.do(c.requestProgress)
	require.Empty(t, c.drain())
	w.follow()
	require.Empty(t, c.drain())

	w.catchUp()
	got := c.drain()
	require.Len(t, got, 2)
	require.Len(t, got[0].Events, 1)
	require.EqualValues(t, clientv3.InvalidWatchID, got[1].WatchId)
	require.Equal(t, w.etcd.Rev(), got[1].Header.Revision)
}

func TestHeldProgressRequestSurvivesAWatchFromTheNextRevision(t *testing.T) {
	w := newWorld(t)
	c := w.connect()
	c.watch(create{key: []byte("k")})
	w.commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("other"), nil, lease.NoLease) })
	rev := w.etcd.Rev()
	w.floor.Store(rev)
	c.do(c.requestProgress)
	c.watch(create{key: []byte("k"), start: rev + 1})
	c.do(c.requestProgress) // etcd answers the first request, and drops this one.
	c.drain()

	w.follow()
	got := c.drain()
	require.Len(t, got, 1)
	require.Equal(t, rev, got[0].Header.Revision)
}

func TestBookmarkIsSentOnlyWhenTrue(t *testing.T) {
	w := newWorld(t)
	rev := w.put("k", 0)
	for start, sent := range map[int64]bool{0: true, rev: false, rev + 1: true, rev + 2: false} {
		c := w.connect()
		c.watch(create{key: []byte("k"), start: start})
		c.drain()
		c.bookmark()
		c.flush()
		require.Equal(t, sent, len(c.drain()) == 1, "a watch from revision %d", start)
	}
}

// The real loop and real writers run here, so a lost wake-up hangs and a
// goroutine left over fails TestMain.
func TestResumeStormUnderWritesLosesNothing(t *testing.T) {
	const streams, watches, writes = 2, maxGroup + stepWork, 20
	w := newWorld(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() { w.hub.catchUp(ctx) })
	for i := range writes {
		w.put(fmt.Sprint(i%2), 0)
	}

	var all []*stream
	queued := make([][]entry, streams)
	for i := range streams {
		s := &stream{limits: Limits{Used: &w.used}}
		s.wake = func() {
			wg.Go(func() {
				for batch := s.take(nil); batch != nil; batch = s.take(batch) {
					queued[i] = append(queued[i], *batch...)
				}
			})
		}
		require.NoError(t, w.hub.open(s))
		all = append(all, s)
		for n := range watches {
			require.NoError(t, s.request(ctx, func() { s.create(&create{key: fmt.Append(nil, n%2), start: 1}) }))
		}
		s.flush()
	}
	for i := range writes {
		w.put(fmt.Sprint(i%2), 0)
	}

	for i, s := range all {
		require.NoError(t, s.request(ctx, s.requestProgress))
		require.NoError(t, s.await(ctx, func() bool { return s.progress.asked == 0 && !s.draining }))
		s.close()
		var versions [watches]int64
		for _, resp := range received(t, queued[i]) {
			for _, ev := range resp.Events {
				if versions[resp.WatchId]++; versions[resp.WatchId] != ev.Kv.Version {
					t.Fatalf("watch %d got version %d as its event %d", resp.WatchId, ev.Kv.Version, versions[resp.WatchId])
				}
			}
		}
		for _, version := range versions {
			require.EqualValues(t, writes, version)
		}
	}
	cancel()
	wg.Wait()
	w.requireEmpty()
}
