package mirror

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

func storeWithKeys(t testing.TB, n int) *Store {
	s, err := NewStore(t.TempDir(), "")
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	for keys := range slices.Chunk(rand.New(rand.NewPCG(1, 1)).Perm(n), 1000) {
		var events []*mvccpb.Event
		for _, key := range keys {
			events = append(events, put(fmt.Sprintf("%d/%030d", key%8, key), s.Rev()+1, s.Rev()+1, 1)...)
		}
		_, err := s.Apply(events)
		require.NoError(t, err)
		s.backend.ForceCommit()
	}
	return s
}

func TestACatalogThatIsFilledUnderWritesEqualsTheStore(t *testing.T) {
	for seed := range uint64(10) {
		s, random := storeWithKeys(t, 3000), rand.New(rand.NewPCG(seed, 0))
		scramble(t, s, random, 20)
		prefixes := []string{"", "3", "9"}
		for _, prefix := range prefixes {
			s.catalogOf(prefix)
			scramble(t, s, random, 30)
		}
		require.NoError(t, s.Compact(s.Rev()))
		for _, prefix := range prefixes {
			var want []Entry
			var bytes int64
			require.NoError(t, s.eachKey("", s.Rev(), func(kv *mvccpb.KeyValue) {
				if size := int64(len(kv.Key) + len(kv.Value)); keyspace.Namespace(prefix).Holds(kv.Key) {
					want, bytes = append(want, Entry{string(kv.Key), size, kv.Lease, kv.CreateRevision}), bytes+size
				}
			}))
			c, err := s.Catalog(t.Context(), prefix)
			require.NoError(t, err)
			require.Equal(t, bytes, c.measure(nil))
			listing := c.Listing()
			scramble(t, s, random, 5)
			require.Equal(t, want, slices.Collect(listing.In(keyspace.Range{})))
		}
	}
}

func TestAPageDoesNotUndoALaterWrite(t *testing.T) {
	s := storeWithKeys(t, 1)
	c, err := s.Catalog(t.Context(), "k")
	require.NoError(t, err)
	c.written = map[string]struct{}{}
	c.apply(&mvccpb.Event{Type: mvccpb.Event_DELETE, Kv: &mvccpb.KeyValue{Key: []byte("k")}})
	c.addRead(&mvccpb.KeyValue{Key: []byte("k")})
	require.Zero(t, c.measure(nil))
}

func BenchmarkCatalogOfAMillionKeys(b *testing.B) {
	const keys = 1_000_000
	s := storeWithKeys(b, keys)
	heap := func() float64 {
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	before := heap()
	for b.Loop() {
		s.catalogs.all = nil
		_, err := s.Catalog(b.Context(), "")
		require.NoError(b, err)
	}
	b.ReportMetric((heap()-before)/keys/float64(b.N), "B/key")
}
