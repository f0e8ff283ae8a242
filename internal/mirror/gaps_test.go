package mirror

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

// storeWithGaps has the key k put at the revisions gap+1, 2*gap+1 and so on.
func storeWithGaps(t testing.TB, gap, puts int64) *Store {
	s, err := NewStore(t.TempDir(), "k")
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	for version := int64(1); version <= puts; version++ {
		_, err := s.Apply(put("k", gap+1, version*gap+1, version))
		require.NoError(t, err)
	}
	return s
}

func TestAStoreWithGapsAndItsCopyAnswerAtEveryRevision(t *testing.T) {
	const gap = 1_000_000_000
	s := storeWithGaps(t, gap, 3)
	require.NoError(t, s.Compact(gap+500))
	fresh := copyOf(t, s)
	require.NoError(t, s.Advance(4*gap))
	require.NoError(t, fresh.catchUp(s))
	for _, store := range []*Store{s, fresh} {
		for rev, version := range map[int64]int64{gap + 500: 1, 2 * gap: 1, 2*gap + 1: 2, 4 * gap: 3, 0: 3} {
			resp, err := store.Range(t.Context(), &pb.RangeRequest{Key: []byte("k"), Revision: rev})
			require.NoError(t, err)
			require.Equal(t, []int64{4 * gap, version, version*gap + 1}, []int64{resp.Header.Revision, resp.Kvs[0].Version, resp.Kvs[0].ModRevision})
		}
		for rev, want := range map[int64]error{gap + 499: mvcc.ErrCompacted, 4*gap + 1: mvcc.ErrFutureRev} {
			_, err := store.Range(t.Context(), &pb.RangeRequest{Key: []byte("k"), Revision: rev})
			require.ErrorIs(t, err, want)
		}
		require.EqualValues(t, 3*gap+1, store.Skip(gap+500, 1))
		require.Greater(t, store.Skip(gap+500, 2), store.Rev())
	}
	_, err := s.Apply([]*mvccpb.Event{{Type: mvccpb.Event_DELETE, Kv: &mvccpb.KeyValue{Key: []byte("k"), ModRevision: 5 * gap}}})
	require.NoError(t, err)
	require.NoError(t, s.Advance(6*gap))
	past, err := s.Versions(t.Context(), VersionQuery{Key: []byte("k"), Limit: 10, Bytes: 1 << 20, Patience: time.Minute})
	require.NoError(t, err)
	require.Len(t, past.Events, 4)
	require.EqualValues(t, 5*gap, past.Events[0].Kv.ModRevision)

	_, err = s.Apply(put("k", 6*gap, 6*gap, 1))
	require.ErrorIs(t, err, errDiverged, "an event came after progress had passed it")
}

func FuzzManifest(f *testing.F) {
	valid, _ := (&manifest{Format: keptFormat, MVCC: "3.7", Timeline: timeline{Points: []point{{}}}}).encode()
	f.Add(valid)
	f.Add(fmt.Appendf(nil, "%.40s", valid))
	f.Fuzz(func(t *testing.T, text []byte) {
		if m, err := decodeManifest(text); err == nil {
			require.Equal(t, keptFormat, m.Format)
			require.NotEmpty(t, m.Timeline.Points)
		}
	})
}
