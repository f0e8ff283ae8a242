package backends

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

func update(snapshot bool, keysAndValues ...string) watchproxy.Update {
	u := watchproxy.Update{Snapshot: snapshot}
	for i := 0; i < len(keysAndValues); i += 2 {
		u.Items = append(u.Items, watchproxy.Item{Key: []byte(keysAndValues[i]), Value: []byte(keysAndValues[i+1])})
	}
	return u
}

func addresses(t *testing.T, s *Set, prefix string) (all []string) {
	t.Helper()
	require.NoError(t, s.Each(t.Context(), prefix, nil, func(address string) { all = append(all, address) }))
	return all
}

func TestBackendsComeInKeyOrderAndASnapshotReplacesThem(t *testing.T) {
	s := NewSet(zap.NewNop())
	s.apply(update(true, "/s/web/b", "b:1", "/s/web0", "x:1", "/s/we/a", "x:1"))
	s.apply(update(false, "/s/web/c", "c:1", "/s/web/a", "z:1"))
	require.Equal(t, []string{"z:1", "b:1", "c:1"}, addresses(t, s, "/s/web/"))
	s.apply(watchproxy.Update{Items: []watchproxy.Item{{Key: []byte("/s/web/b"), Deleted: true}}})
	require.Equal(t, []string{"z:1", "c:1"}, addresses(t, s, "/s/web/"))
	s.apply(update(true, "/s/web/d", "d:1"))
	require.Equal(t, []string{"d:1"}, addresses(t, s, "/s/"))
}

func TestABadValueIsLoggedOnceForAsLongAsItStays(t *testing.T) {
	core, logs := observer.New(zap.WarnLevel)
	s := NewSet(zap.New(core))
	s.apply(update(true, "/s/a", "a:1"))
	for _, snapshot := range []bool{false, false, true} {
		s.apply(update(snapshot, "/s/a", "bad"))
	}
	require.Empty(t, addresses(t, s, "/s/"))
	require.Equal(t, 1, logs.Len())
	s.apply(update(false, "/s/a", "worse"))
	require.Equal(t, 2, logs.Len())
}

func TestARequestWaitsBrieflyForTheFirstSnapshot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, began := NewSet(zap.NewNop()), time.Now()
		require.ErrorIs(t, s.Each(t.Context(), "/s/", nil, nil), errNotReady)
		require.Equal(t, readyWait, time.Since(began))
		time.AfterFunc(readyWait/2, func() { s.apply(update(true, "/s/a", "a:1")) })
		require.Equal(t, []string{"a:1"}, addresses(t, s, "/s/"))
	})
}
