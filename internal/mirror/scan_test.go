package mirror

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

func TestAScanKeepsToOneRevisionOrFails(t *testing.T) {
	s := storeWithKey(t)
	add := func() {
		rev := s.Rev() + 1
		_, err := s.Apply(put(fmt.Sprintf("k%03d", rev), rev, rev, 1))
		require.NoError(t, err)
	}
	for range 99 {
		add()
	}
	all := &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}}
	began, visited := s.Rev(), 0
	resp, err := s.Scan(t.Context(), all, func(page []*mvccpb.KeyValue) bool { visited += len(page); add(); return true })
	require.NoError(t, err)
	require.Equal(t, 100, visited)
	require.EqualValues(t, 100, resp.Count)
	require.Equal(t, began, resp.Header.Revision)
	require.False(t, resp.More)

	resp, err = s.Scan(t.Context(), all, func([]*mvccpb.KeyValue) bool { return false })
	require.NoError(t, err)
	require.Equal(t, s.Rev()-1, resp.Count)
	require.True(t, resp.More)

	compact := func([]*mvccpb.KeyValue) bool { add(); return s.Compact(s.Rev()) == nil }
	_, err = s.Scan(t.Context(), all, compact)
	require.ErrorIs(t, err, errScanOvertaken)
	all.Revision = s.Rev()
	_, err = s.Scan(t.Context(), all, compact)
	require.ErrorIs(t, err, mvcc.ErrCompacted)
}
