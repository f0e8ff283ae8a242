package watchproxy

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/snapshot"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hub"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/hubtest"
)

// large is a value of which a few fill a stream's buffer.
const large = 300 << 10

// A world has a hub that catches up by itself.
type world struct {
	*hubtest.World
	hub *hub.Hub
	// proxy cannot reach etcd.
	proxy *Proxy
}

func newWorld(t *testing.T) *world {
	w := &world{World: hubtest.New(t)}
	w.hub = hub.New(2, w.Floor.Load)
	w.Sink = w.hub
	w.proxy = &Proxy{hub: w.hub, mirror: mirror.New(nil, zap.NewNop()), followers: followers{items: newItemPool()}}
	w.Seed(0)
	var running sync.WaitGroup
	running.Go(func() { w.hub.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return w
}

// A consumer checks all that a Follower tells it against the world's etcd.
type consumer struct {
	*Follower
	world  *world
	prefix string
	// cursor is the highest revision that the follower has vouched for.
	cursor int64
	// fresh is true until the first snapshot, and lost while one is excused by a
	// change of history.
	fresh, lost bool
}

// consume follows prefix as a proxy that cannot reach etcd would.
func (w *world) consume(prefix string, sel Selection) *consumer {
	sel.Key, sel.End = keyspace.Prefix(prefix)
	return &consumer{Follower: w.proxy.FollowEncoded(sel, w.proxy.followers.items), world: w, prefix: prefix, cursor: sel.After, fresh: !sel.Resume}
}

// step takes one update if that needs no wait, and reports whether there was one.
func (c *consumer) step() bool {
	t := c.world.T
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	update, err := c.withItems(c.Next(ended))
	if errors.Is(err, context.Canceled) {
		update, err = c.withItems(c.Start(t.Context()))
	}
	require.NoError(t, err)
	switch {
	case update.Snapshot:
		require.True(t, c.fresh || c.lost || c.cursor+1 < c.world.Store.Compacted(), "a needless snapshot at cursor %d", c.cursor)
		require.GreaterOrEqual(t, update.Revision, c.cursor)
		require.Equal(t, c.stateAt(update.Revision), summarise(update.Items))
		c.cursor, c.fresh, c.lost = update.Revision, false, false
	case len(update.Items) > 0:
		require.False(t, c.fresh, "a change before the first snapshot")
		require.Greater(t, update.Revision, c.cursor)
		require.Equal(t, c.changesUpTo(update.Revision), summarise(update.Items))
		c.cursor = update.Revision
	}
	position, _ := c.Position()
	require.Empty(t, c.changesUpTo(position), "the position passed these")
	c.cursor = max(c.cursor, position)
	return update.Snapshot || len(update.Items) > 0
}

func summarise(items []Item) (lines []string) {
	for _, i := range items {
		lines = append(lines, fmt.Sprintf("%s=%.8q/%d@%d deleted:%t", i.Key, i.Value, len(i.Value), i.Revision, i.Deleted))
	}
	return lines
}

func (c *consumer) stateAt(rev int64) []string {
	result, err := c.world.Etcd.Range(c.world.T.Context(), []byte{0}, []byte{}, mvcc.RangeOptions{Rev: rev})
	require.NoError(c.world.T, err)
	var items []Item
	for _, kv := range result.KVs {
		if strings.HasPrefix(string(kv.Key), c.prefix) {
			items = append(items, Item{Key: kv.Key, Value: kv.Value, Revision: kv.ModRevision})
		}
	}
	return summarise(items)
}

func (c *consumer) changesUpTo(rev int64) []string {
	var items []Item
	for _, events := range c.world.History {
		for _, ev := range events {
			if at := ev.Kv.ModRevision; at > c.cursor && at <= rev && strings.HasPrefix(string(ev.Kv.Key), c.prefix) {
				items = append(items, Item{ev.Kv.Key, ev.Kv.Value, at, ev.Type == mvccpb.Event_DELETE})
			}
		}
	}
	return summarise(items)
}

func (c *consumer) settle() {
	require.Eventually(c.world.T, func() bool {
		_, current := c.Position()
		c.step()
		return current
	}, time.Minute, time.Millisecond)
	require.Equal(c.world.T, c.world.Store.Rev(), c.cursor)
}

func TestAFollowerYieldsTheStoresStateAndThenEveryChange(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			followAtRandom(newWorld(t), rand.New(rand.NewPCG(seed, 0)))
		})
	}
}

func followAtRandom(w *world, r *rand.Rand) {
	prefixes := []string{"", "a/", "a/1", "b/"}
	consumers := make([]*consumer, len(prefixes))
	for i, prefix := range prefixes {
		consumers[i] = w.consume(prefix, Selection{})
	}
	for range 500 {
		// The first consumers get few turns, so that their buffers fill.
		i := max(r.IntN(len(consumers)), r.IntN(len(consumers)))
		switch c, n := consumers[i], r.IntN(100); {
		case n < 35:
			w.Commit(func(txn mvcc.TxnWrite) { writeAtRandom(txn, r) })
		case n < 55:
			for w.Follow() && r.IntN(4) > 0 {
				consumers[len(consumers)-1].step()
			}
		case n < 90:
			c.step()
		case n < 95 && !c.fresh:
			c.Close()
			consumers[i] = w.consume(c.prefix, Selection{Resume: true, After: r.Int64N(c.cursor + 1)})
		case n == 95 || n == 96:
			if rev := w.Store.Rev() - r.Int64N(5); rev > w.Store.Compacted() {
				w.Compact(rev)
			}
		case n == 97:
			w.hub.Suspend(nil)
			w.Seed(w.Store.Compacted())
		case n == 98:
			w.hub.Replace(w.Store.Rev())
			w.Seed(w.Store.Compacted())
			for _, c := range consumers {
				c.lost = true
			}
		}
	}
	for w.Follow() {
		consumers[0].step()
	}
	for _, c := range consumers {
		c.settle()
		c.Close()
	}
	require.Zero(w.T, w.hub.Stats().Streams)
}

func writeAtRandom(txn mvcc.TxnWrite, r *rand.Rand) {
	group := []string{"a/", "a0", "b/"}[r.IntN(3)]
	if r.IntN(8) == 0 {
		txn.DeleteRange(keyspace.Prefix(group))
		return
	}
	for _, n := range r.Perm(12)[:1+r.IntN(3)] {
		value := fmt.Append(nil, r.Uint32())
		if r.IntN(12) == 0 {
			value = append(value, make([]byte, large)...)
		}
		txn.Put(fmt.Append(nil, group, n), value, lease.NoLease)
	}
}

func TestAFollowerThatStallsFallsBehindAndLosesNothing(t *testing.T) {
	w := newWorld(t)
	c := w.consume("a", Selection{})
	defer c.Close()
	require.True(t, c.step())
	for range 20 {
		w.Put("a", large)
	}
	require.EqualValues(t, 1, w.hub.Stats().CatchingUp)
	c.settle()
}

func TestABacklogEndsAsSoonAsTheFollowerIsCurrent(t *testing.T) {
	w := newWorld(t)
	changed, last := w.Put("a", 1), w.Put("other", 1)
	for after, want := range map[int64]int64{changed - 1: changed, changed: 0, last: 0} {
		c := w.consume("a", Selection{Resume: true, After: after})
		update, err := c.Backlog(t.Context())
		require.NoError(t, err)
		require.Equal(t, want, update.Revision)
		update, err = c.Backlog(t.Context())
		require.NoError(t, err)
		require.Zero(t, update)
		position, current := c.Position()
		require.True(t, current)
		require.Equal(t, last, position)
		c.Close()
	}
}

func TestACursorAheadOfTheMirrorIsNotTrustedUntilTheMirrorReachesIt(t *testing.T) {
	w := newWorld(t)
	c := w.consume("a", Selection{Resume: true, After: 3})
	defer c.Close()
	require.False(t, c.step())
	position, current := c.Position()
	require.False(t, current)
	require.EqualValues(t, 3, position)
	for range 3 {
		w.Put("a", 1)
	}
	c.settle()
}

func TestAFollowerReportsABrokenMirrorAndGoesOnAfterIt(t *testing.T) {
	w := newWorld(t)
	c := w.consume("a", Selection{})
	defer c.Close()
	require.True(t, c.step())
	w.hub.Suspend(errors.New("the disk is full"))
	_, err := c.withItems(c.Next(t.Context()))
	require.ErrorIs(t, err, errBroken)
	w.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("a"), []byte("missed"), lease.NoLease) })
	w.Seed(0)
	c.settle()
}

func TestFollowersMayChangeTheItemsOfASharedSnapshot(t *testing.T) {
	w := newWorld(t)
	for i := range 20 {
		w.Put(fmt.Sprint("a", i), large/10)
	}
	// While this is held, every Follower gets the same build.
	key, end := keyspace.Prefix("a")
	held := w.proxy.followers.items.Join(w.Store, key, end)
	defer held.Release()
	var followers sync.WaitGroup
	for range 8 {
		followers.Go(func() {
			c := w.consume("a", Selection{})
			defer c.Close()
			update, err := c.withItems(c.Next(t.Context()))
			assert.NoError(t, err)
			for _, item := range update.Items {
				clear(item.Key[:cap(item.Key)])
				item.Value[0]++
			}
			clear(update.Items)
		})
	}
	followers.Wait()
	c := w.consume("a", Selection{})
	defer c.Close()
	require.True(t, c.step())
}

func TestAFollowerKeepsItsPlaceInTheQueueBetweenCalls(t *testing.T) {
	w := newWorld(t)
	rev := w.Put("a", large)
	memory := budget.New(1, errors.New("full"))
	other := memory.Claim()
	require.True(t, other.Try(large))
	pool := snapshot.NewPool(snapshot.Options{Budget: memory, Encode: func(out *bufio.Writer, kv *mvccpb.KeyValue) { _, _ = out.Write(kv.Value) }})
	f := w.proxy.FollowEncoded(Selection{Key: []byte("a")}, pool)
	defer f.Close()
	for !pool.Starved() {
		brief, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		_, err := f.Next(brief)
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	require.True(t, f.Queued())
	other.Release()
	update, err := f.Next(t.Context())
	require.NoError(t, err)
	require.Equal(t, Update{Snapshot: true, Revision: rev}, update)
	require.Len(t, slices.Concat(f.Encoded()...), large)
	require.False(t, other.Try(large))

	w.Put("a", 1)
	_, err = f.Next(t.Context())
	require.NoError(t, err)
	require.True(t, other.Try(large), "the snapshot was given back")
}

func TestASnapshotOfAFailedStoreWaitsForTheNextStore(t *testing.T) {
	w := newWorld(t)
	rev := w.Put("a", 1)
	require.NoError(t, w.Store.Close())
	c := w.consume("a", Selection{})
	defer c.Close()
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := c.withItems(c.Next(brief))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	w.Seed(0)
	update, err := c.withItems(c.Next(t.Context()))
	require.NoError(t, err)
	require.Equal(t, rev, update.Revision)
}

func TestFollowEachIsWokenByAMirrorThatIsMended(t *testing.T) {
	w := newWorld(t)
	w.Put("a", 1)
	revisions, enough := make(chan int64), errors.New("enough")
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() {
		assert.ErrorIs(t, w.proxy.FollowEach(t.Context(), Selection{Key: []byte("a")}, func(u Update) error {
			revisions <- u.Revision
			if u.Snapshot {
				return nil
			}
			return enough
		}), enough)
	})
	first := <-revisions
	w.hub.Suspend(errors.New("the disk is full"))
	w.Commit(func(txn mvcc.TxnWrite) { txn.Put([]byte("a"), []byte("missed"), lease.NoLease) })
	w.Seed(0)
	require.Equal(t, first+1, <-revisions)
}

func TestFollowersAheadOfTheMirrorGoOnWhenTheOneThatProbesHasLeft(t *testing.T) {
	w := newWorld(t)
	ctx, leave := context.WithCancel(t.Context())
	var followers sync.WaitGroup
	defer followers.Wait()
	follow := func(ctx context.Context, want int64) {
		followers.Go(func() {
			c := w.consume("a", Selection{Resume: true, After: 3})
			defer c.Close()
			update, _ := c.withItems(c.Next(ctx))
			assert.Equal(t, want, update.Revision)
		})
	}
	follow(ctx, 0)
	require.Eventually(t, w.proxy.followers.probing.Load, time.Minute, time.Millisecond)
	for range 20 {
		follow(t.Context(), 4)
	}
	await := func(n int64) {
		require.Eventually(t, func() bool { return w.hub.Stats().Streams == n }, time.Minute, time.Millisecond)
	}
	await(21)
	leave()
	await(20)
	for range 3 {
		w.Put("a", 1)
	}
}

func TestASnapshotOfOneKeyHasNoOther(t *testing.T) {
	w := newWorld(t)
	rev := w.Put("a", 0)
	w.Put("b", 0)
	f := w.proxy.FollowEncoded(Selection{Key: []byte("a")}, w.proxy.followers.items)
	defer f.Close()
	update, err := f.withItems(f.Next(t.Context()))
	require.NoError(t, err)
	require.Equal(t, []Item{{Key: []byte("a"), Revision: rev}}, update.Items)
}
