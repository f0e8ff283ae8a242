package mirror

import (
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/pkg/v3/traceutil"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

func TestNoCompactionLosesAKeyThatWasDeletedAndPutInOneRevision(t *testing.T) {
	s := storeWithKey(t)
	for rev := int64(3); rev <= 6; rev++ {
		deletion := &mvccpb.Event{Type: mvccpb.Event_DELETE, Kv: &mvccpb.KeyValue{Key: []byte("a"), ModRevision: rev}}
		_, err := s.Apply(append([]*mvccpb.Event{deletion}, put("a", rev, rev, 1)...))
		require.NoError(t, err)
	}
	_, err := s.Apply(put("b", 7, 7, 1))
	require.NoError(t, err)

	for rev := int64(4); rev <= 7; rev++ {
		require.NoError(t, s.Compact(rev))
		require.Equal(t, rev, s.Compacted())
		// mvcc answers a compaction that is too old once the earlier ones are done.
		done, err := s.kv.Compact(traceutil.TODO(), 1)
		require.ErrorIs(t, err, mvcc.ErrCompacted)
		<-done
		for _, store := range []*Store{s, copyOf(t, s)} {
			resp, err := store.Range(t.Context(), &pb.RangeRequest{Key: []byte("a"), Revision: rev})
			require.NoError(t, err)
			require.Len(t, resp.Kvs, 1)
			require.Equal(t, min(rev, 6), resp.Kvs[0].ModRevision)
		}
	}
	require.EqualValues(t, 7, s.kv.FirstRev(), "the next safe compaction takes the rest")
}
