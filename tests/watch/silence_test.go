package watch_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestSilentClientStillGetsEvents(t *testing.T) {
	t.Parallel()
	// These are a minute by default. Only the passing of time can show that they do not apply.
	const timeouts, silence = "timeouts {\nread_body_idle 1s\nwrite_idle 1s\nread_header 1s\nidle 1s\n}", 4 * time.Second
	etcd := rig.StartEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Global: "servers {\nprotocols h1 h2 h2c\n" + timeouts + "\n}"})
	w := dial(t, proxy.Addr).watch().create(&create{Key: []byte("k")})
	time.Sleep(silence)

	rev := dial(t, etcd.Addr).put("k", "v")
	require.Equal(t, rev, w.events(1)[0].Kv.ModRevision)
	w.send(cancelRequest(0))
	require.True(t, w.next().Canceled, "the stream must still take requests")
}
