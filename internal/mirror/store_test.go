package mirror

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func put(key string, created, rev, version int64) []*mvccpb.Event {
	return []*mvccpb.Event{{Kv: &mvccpb.KeyValue{Key: []byte(key), CreateRevision: created, ModRevision: rev, Version: version}}}
}

// storeWithKey returns a store in which "a" was created at revision 2.
func storeWithKey(t *testing.T) *Store {
	t.Helper()
	s, err := NewStore(t.TempDir(), "")
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	_, err = s.Apply(put("a", 2, 2, 1))
	require.NoError(t, err)
	return s
}

func TestARevisionThatDoesNotFollowIsNeverReadable(t *testing.T) {
	for name, events := range map[string][]*mvccpb.Event{
		"a gap":                   put("a", 2, 4, 2),
		"a repeat":                put("a", 2, 2, 1),
		"a skipped version":       put("a", 2, 3, 3),
		"a second creation":       put("a", 3, 3, 1),
		"a delete of no such key": {{Type: mvccpb.Event_DELETE, Kv: &mvccpb.KeyValue{Key: []byte("b"), ModRevision: 3}}},
	} {
		t.Run(name, func(t *testing.T) {
			s := storeWithKey(t)
			_, err := s.Apply(events)
			require.ErrorIs(t, err, errDiverged)
			require.EqualValues(t, 2, s.Rev())
			if resp, err := s.Range(t.Context(), &pb.RangeRequest{Key: []byte("a")}); err == nil {
				require.EqualValues(t, 2, resp.Header.Revision)
			} else {
				require.ErrorIs(t, err, ErrStore)
			}
		})
	}
}

func TestAPanicReleasesThoseWhoWaitForItsLock(t *testing.T) {
	rig.Slow(t)
	s := storeWithKey(t)
	locked, waiting, failed := make(chan struct{}), make(chan struct{}), make(chan error)
	tx := s.backend.BatchTx()
	go func() {
		failed <- s.guard(func() error {
			tx.LockOutsideApply()
			close(locked)
			<-waiting
			panic("a bad page")
		})
	}()
	<-locked
	err := s.guard(func() error {
		close(waiting)
		tx.LockOutsideApply()
		return nil
	})
	require.ErrorIs(t, err, ErrStore)
	require.ErrorContains(t, <-failed, "a bad page")
	require.NoError(t, s.Close())
	require.NoDirExists(t, s.scratch.dir)
}

func TestClosingSurvivesAFileThatCannotBeRead(t *testing.T) {
	s := storeWithKey(t)
	require.NoError(t, s.commitIfDue())
	require.NoError(t, os.Truncate(s.scratch.file(), 0))
	require.NoError(t, s.Close())
	require.NoDirExists(t, s.scratch.dir)
}

func TestAPageHasEachChangeOnceOnEitherSideOfACommit(t *testing.T) {
	s := storeWithKey(t)
	requireRevisions := func(want ...int64) {
		t.Helper()
		var page Page
		require.NoError(t, s.ReadPage(&page, 1, s.Rev()+1))
		var got []int64
		for _, c := range page.Changes {
			got = append(got, c.Rev)
		}
		require.Equal(t, want, got)
	}
	requireRevisions(2)
	require.NoError(t, s.commitIfDue())
	requireRevisions(2)
	_, err := s.Apply(put("a", 2, 3, 2))
	require.NoError(t, err)
	requireRevisions(2, 3)
}
