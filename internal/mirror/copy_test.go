package mirror

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

// scramble applies random revisions of puts and deletes, and commits now and then.
func scramble(t *testing.T, s *Store, random *rand.Rand, revisions int) {
	t.Helper()
	for range revisions {
		var events []*mvccpb.Event
		for _, n := range random.Perm(8)[:1+random.IntN(3)] {
			kv := &mvccpb.KeyValue{Key: fmt.Append(nil, n), ModRevision: s.Rev() + 1}
			now, err := s.Range(t.Context(), &pb.RangeRequest{Key: kv.Key})
			require.NoError(t, err)
			if len(now.Kvs) > 0 && random.IntN(3) == 0 {
				events = append(events, &mvccpb.Event{Type: mvccpb.Event_DELETE, Kv: kv})
				continue
			}
			kv.Value, kv.Lease, kv.CreateRevision, kv.Version = fmt.Append(nil, random.Int()), random.Int64N(3), kv.ModRevision, 1
			if len(now.Kvs) > 0 {
				kv.CreateRevision, kv.Version = now.Kvs[0].CreateRevision, now.Kvs[0].Version+1
			}
			events = append(events, &mvccpb.Event{Kv: kv})
		}
		_, err := s.Apply(events)
		require.NoError(t, err)
		if random.IntN(5) == 0 {
			s.backend.ForceCommit()
		}
	}
}

func copyOf(t *testing.T, s *Store) *Store {
	t.Helper()
	fresh, err := s.copyTo(t.Context(), t.TempDir())
	require.NoError(t, err)
	t.Cleanup(func() { _ = fresh.Close() })
	return fresh
}

func TestACopyHasTheSameKeysAndHistory(t *testing.T) {
	for seed := range uint64(20) {
		random, old := rand.New(rand.NewPCG(seed, 0)), storeWithKey(t)
		scramble(t, old, random, 30)
		if seed%2 == 0 {
			require.NoError(t, old.Compact(2+random.Int64N(old.Rev()-1)))
		}
		fresh := copyOf(t, old)
		scramble(t, old, random, random.IntN(30))
		require.NoError(t, fresh.catchUp(old))

		require.Equal(t, old.Rev(), fresh.Rev())
		require.Equal(t, old.Compacted(), fresh.Compacted())
		for rev := max(1, old.Compacted()); rev <= old.Rev(); rev++ {
			var keys [2]string
			var marks [2]mark
			for i, s := range []*Store{old, fresh} {
				resp, err := s.Range(t.Context(), &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}, Revision: rev})
				require.NoError(t, err)
				keys[i] = resp.String()
				marks[i], err = s.markAt(rev)
				require.NoError(t, err)
			}
			require.Equal(t, keys[0], keys[1], "seed %d, revision %d", seed, rev)
			require.Equal(t, marks[0], marks[1], "seed %d, revision %d", seed, rev)
		}
	}
}

func TestACopyThatCompactionOvertakesIsRefused(t *testing.T) {
	old := storeWithKey(t)
	fresh := copyOf(t, old)
	scramble(t, old, rand.New(rand.NewPCG(1, 0)), 10)
	require.NoError(t, old.Compact(old.Rev()))
	require.ErrorIs(t, fresh.catchUp(old), mvcc.ErrCompacted)
}

func TestAFingerprintTellsACompactedHistoryFromARestoredOne(t *testing.T) {
	served := storeWithKey(t)
	restored := copyOf(t, served)
	_, err := served.Apply(put("a", 2, 3, 2))
	require.NoError(t, err)
	continued := copyOf(t, served)
	keys, err := fingerprintOf(served)
	require.NoError(t, err)

	for store, want := range map[*Store]bool{continued: true, restored: false} {
		// Nothing that is left of these revisions is old enough to compare.
		for first := store.Rev() + 1; store.Rev() < 9; {
			_, err := store.Apply(put("b", first, store.Rev()+1, store.Rev()+2-first))
			require.NoError(t, err)
		}
		require.NoError(t, store.Compact(9))
		agrees, err := keys.agrees(store)
		require.NoError(t, err)
		require.Equal(t, want, agrees)
	}
}
