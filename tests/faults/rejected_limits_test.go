package faults

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestTheLimitsOfARejectedReloadApplyToNoClient(t *testing.T) {
	t.Parallel()
	const servers = "servers {\nmax_header_size 30000\nlistener_wrappers {\netcd {\nmax_connections 999\n}\n}\n}"
	proxy, _ := proxied(t, rig.ProxyOptions{Global: servers})
	put := func(kv pb.KVClient) {
		ctx := metadata.AppendToOutgoingContext(rig.Bounded(t), "padding", strings.Repeat("p", 5000))
		_, err := kv.Put(ctx, &pb.PutRequest{Key: []byte("key")})
		require.NoError(t, err)
	}
	connected := pb.NewKVClient(rig.Conn(t, proxy.Addr))
	put(connected)
	tighter := strings.NewReplacer(`"max_header_bytes":30000`, `"max_header_bytes":1000`, `"max_connections":999`, `"max_connections":1`)
	holdAReload(t, proxy, tighter, func() {
		put(connected)
		// The kernel gives each new connection to either config's listener.
		for range 10 {
			put(pb.NewKVClient(rig.Conn(t, proxy.Addr)))
		}
	})
}
