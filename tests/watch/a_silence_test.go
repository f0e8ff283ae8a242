package watch_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// This file sorts first, and the test opens its stream before it turns parallel,
// so that the silence passes while the other tests run.
func TestSilentClientStillGetsEvents(t *testing.T) {
	const silence = 70 * time.Second // Caddy's idle timeouts are a minute.
	etcd, proxy := startPair(t)
	w := dial(t, proxy.Addr).watch().create(&create{Key: []byte("k")})
	passed := time.After(silence)
	t.Parallel()
	<-passed

	rev := dial(t, etcd.Addr).put("k", "v")
	require.Equal(t, rev, w.events(1)[0].Kv.ModRevision)
	w.send(cancelRequest(0))
	require.True(t, w.next().Canceled, "the stream must still take requests")
}
