package hub

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy/internal/wire"
)

// worldWithGaps mirrors a prefix whose one key was put so many times, with a gap before each.
func worldWithGaps(t testing.TB, gap, puts int64) *world {
	w := newWorld(t, 1)
	store, err := mirror.NewStore(t.TempDir(), "p")
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	for version := int64(1); version <= puts; version++ {
		kv := &mvccpb.KeyValue{Key: []byte("p"), CreateRevision: gap + 2, ModRevision: version*(gap+1) + 1, Version: version}
		_, err := store.Apply([]*mvccpb.Event{{Kv: kv}})
		require.NoError(t, err)
	}
	w.hub.Adopt(store)
	return w
}

// replay returns the steps that it takes to give a new watch all of the history.
func replay(t testing.TB, w *world, puts int) (steps int) {
	c := w.connect()
	defer c.Close()
	c.watch(wire.Create{Key: []byte("p"), End: []byte("q"), Start: 1})
	events := 0
	for more := true; more; more = c.woken.Load() || w.hub.Stats().CatchingUp > 0 {
		steps += w.catchUp()
		for _, resp := range c.drain() {
			events += len(resp.Events)
		}
	}
	require.Equal(t, puts, events)
	return steps
}

func TestAGapOfABillionRevisionsTakesNoMoreStepsThanAGapOfOne(t *testing.T) {
	const puts = 5000
	require.LessOrEqual(t, replay(t, worldWithGaps(t, 1e9, puts), puts), replay(t, worldWithGaps(t, 1, puts), puts))
}

func BenchmarkWritingAndReplayingWithGaps(b *testing.B) {
	const puts = 10_000
	for name, gap := range map[string]int64{"of one": 1, "of a billion": 1e9} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				replay(b, worldWithGaps(b, gap, puts), puts)
			}
		})
	}
}
