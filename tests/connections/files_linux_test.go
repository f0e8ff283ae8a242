package connections

import (
	"io"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/net/http2"
	"golang.org/x/sys/unix"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// crowd connects so many clients: a third each of HTTP/2, of HTTP/1.1, and that say nothing.
func crowd(t *testing.T, addr string, clients int) (conns []net.Conn) {
	const emptySettings = "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
	greetings := []string{http2.ClientPreface + emptySettings, "GET /version HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n", ""}
	for i := range clients {
		conn := connect(t, addr)
		_, _ = io.WriteString(conn, greetings[i%len(greetings)]) // It may have been refused already.
		conns = append(conns, conn)
	}
	return conns
}

func TestClientsCannotTakeTheFilesThatEtcdNeeds(t *testing.T) {
	t.Parallel()
	const limit, extra = 500, 700
	for name, c := range map[string]struct {
		goServer bool
		target   string
	}{
		"at the wrapper":              {false, "proxy"},
		"at Go's server":              {true, "proxy"},
		"at a site with no etcd":      {true, "other"},
		"at the admin API, unguarded": {false, "admin"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd, other := rig.StartEtcd(t), rig.Addr(t)
			proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, GoServer: c.goServer, Sites: "http://" + other + " {\nrespond other\n}"})
			target := map[string]string{"proxy": proxy.Addr, "other": other, "admin": proxy.Admin}[c.target]
			require.NoError(t, unix.Prlimit(proxy.PID(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: limit}, nil))

			holder := dial(t, proxy.Addr, nil)
			watch, leases := holder.watch(t.Context(), "key"), pb.NewLeaseClient(holder)
			lease, err := leases.LeaseGrant(rig.Bounded(t), &pb.LeaseGrantRequest{TTL: 20})
			require.NoError(t, err)
			keepAlives, err := leases.LeaseKeepAlive(t.Context())
			require.NoError(t, err)
			requireRenewal := func() {
				require.NoError(t, keepAlives.Send(&pb.LeaseKeepAliveRequest{ID: lease.ID}))
				renewed, err := keepAlives.Recv()
				require.NoError(t, err)
				require.Equal(t, lease.TTL, renewed.TTL)
			}
			requireRenewal()

			conns := crowd(t, target, extra)
			etcd.Kill()
			// These take the descriptors that the connections to etcd have left.
			conns = append(conns, crowd(t, target, 50)...)
			etcd.Restart()
			rig.Eventually(t, "the proxy to reach etcd again", func() bool { return holder.put("other") == nil })
			requireRenewal()
			holder.requireEvent(watch, "key")
			require.EqualValues(t, 1, holder.dials.Load())

			if c.target != "admin" {
				conns = append(conns, crowd(t, target, 50)...)
				proxy.WaitReady()
				// A client that is refused must not see SETTINGS, or it would not back off.
				_, err = newPeer(t, proxy.Addr).ReadFrame()
				require.Error(t, err)
				require.Positive(t, proxy.Metric(`caddy_etcd_connections_dropped_total{reason="open_files"}`))
				require.Contains(t, proxy.Log(), "raise the process's limit on open files")
				require.NotContains(t, proxy.Log(), "too many open files")
			}

			// The mirror needs new files too, when etcd comes back with another history.
			etcd.Kill()
			require.NoError(t, os.RemoveAll(etcd.DataDir))
			conns = append(conns, crowd(t, target, 50)...)
			etcd.Restart()
			rig.Eventually(t, "the mirror to have seeded again", func() bool {
				stream, err := pb.NewWatchClient(holder).Watch(rig.Bounded(t))
				if err != nil || stream.Send(create("key")) != nil {
					return false
				}
				created, err := stream.Recv()
				return err == nil && created.Header.Revision == 1
			})

			for _, conn := range conns {
				_ = conn.Close()
			}
			late := dial(t, proxy.Addr, nil)
			rig.Eventually(t, "a new client to be served", func() bool { return late.put("other") == nil })
		})
	}
}
