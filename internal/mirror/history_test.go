package mirror

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/internal/upstream/upstreamtest"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestSeedingFromWatchesGivesTheHistoryOfASnapshot(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	var writers errgroup.Group
	for seed := range uint64(16) {
		writers.Go(func() error {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 3 * sliceRevisions / 16 {
				group := fmt.Sprint(random.IntN(20), "/")
				ops := []clientv3.Op{clientv3.OpPut(fmt.Sprint("other", random.IntN(50)), "value"), clientv3.OpPut(fmt.Sprint(group, random.IntN(9)), "value")}
				if random.IntN(5) == 0 {
					ops[1] = clientv3.OpDelete(group, clientv3.WithPrefix())
				}
				if _, err := direct.Txn(t.Context()).Then(ops...).Commit(); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, writers.Wait())
	last := write(t, direct, "last", 1)
	link, err := upstreamtest.Connect(t, etcd.Addr).Link(t.Context())
	require.NoError(t, err)

	changesFrom := func(prefix string, first int64, fill func(*seeder) error) []Change {
		store, err := buildStore(t.TempDir(), prefix, func(store *Store) error {
			return fill(&seeder{link: link, store: store, fragment: true, log: zap.NewNop()})
		})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, store.Close()) })
		require.NoError(t, store.Advance(last))
		require.Equal(t, last, store.Rev())
		var all []Change
		for rev := first; rev <= last; rev++ {
			var page Page
			require.NoError(t, store.ReadPage(&page, rev, rev+1))
			all = append(all, page.Changes...)
		}
		return all
	}
	for _, compacted := range []int64{0, 500, last - sliceRevisions, last - sliceRevisions + 1, last} {
		if compacted > 0 {
			_, err := direct.Compact(t.Context(), compacted, clientv3.WithCompactPhysical())
			require.NoError(t, err)
		}
		first := max(2, compacted)
		want := changesFrom("", first, func(s *seeder) error { return s.fromSnapshot(t.Context(), func() error { return nil }) })
		require.NotEmpty(t, want)
		// These have a change in every revision, in nearly all, in half, in few, and in none.
		for _, prefix := range []string{"", "other", "1", "7/", "none"} {
			got := changesFrom(prefix, first, func(s *seeder) error { return s.fromRange(t.Context(), head{rev: last, compacted: compacted}) })
			under := slices.DeleteFunc(slices.Clone(want), func(c Change) bool { return !strings.HasPrefix(string(c.Key), prefix) })
			require.Equal(t, under, append([]Change{}, got...), "%q, compacted at %d", prefix, compacted)
		}
	}
	rig.Eventually(t, "the watches to end", func() bool { return etcd.Metric("etcd_debugging_mvcc_watcher_total") == 0 })
}
