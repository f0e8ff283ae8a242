package consumers

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A cursor's digest needs the values that a delete removes, although no client is sent them.
func TestClientsOfALargeDeleteDoNotEachHoldItsValues(t *testing.T) {
	const clients, keys, valueSize = 100, 125, 128 << 10
	s := newStore(t)
	w := s.serve(watchConfig)
	var last int64
	for i := range keys {
		last = rig.Put(t, s.client, fmt.Sprint("/config/", i), strings.Repeat("v", valueSize))
	}
	cursor := w.cursor(after(last) + "&timeout=0")
	var streams []*eventStream
	for range clients {
		streams = append(streams, w.events("/", "Last-Event-ID", cursor))
	}
	before := w.Metric("go_memstats_heap_sys_bytes")

	s.commit(clientv3.OpDelete("/config/", clientv3.WithPrefix()))
	for _, stream := range streams {
		require.Len(t, stream.next().Items, keys)
	}
	grown := w.Metric("go_memstats_heap_sys_bytes") - before
	t.Logf("the heap grew by %.0f MiB", grown/(1<<20))
	require.Less(t, grown, float64(clients*keys*valueSize/4))
	require.Equal(t, w.cursor("/"), streams[0].lastID)
}
