package faults

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A network is a cluster whose members can be cut off from proxies, and from one
// another. Each member advertises the address of its link.
type network struct {
	*rig.EtcdCluster
	links map[*rig.Etcd]*rig.Link
	// peerLinks carry what the members say to one another.
	peerLinks []*rig.Link
	// renewalDelay is added to each renewal that a follower passes to its leader.
	renewalDelay atomic.Int64

	mu sync.Mutex
	// ids is in hex, as members name themselves to their peers.
	ids      map[string]*rig.Etcd
	isolated map[*rig.Etcd]bool
}

func startNetwork(t *testing.T, size int, flags ...string) *network {
	t.Helper()
	n := &network{
		EtcdCluster: rig.NewCluster(t, size, rig.EtcdOptions{Flags: flags}), links: map[*rig.Etcd]*rig.Link{},
		ids: map[string]*rig.Etcd{}, isolated: map[*rig.Etcd]bool{},
	}
	for _, m := range n.Members {
		n.links[m] = rig.NewLink(t, m.Addr)
		m.Flags = []string{"--listen-peer-urls=http://" + m.PeerAddr, "--advertise-client-urls=http://" + n.links[m].Addr}
		peers := rig.NewLink(t, n.relayPeers(t, m))
		m.PeerAddr, n.peerLinks = peers.Addr, append(n.peerLinks, peers)
	}
	n.Start()
	for _, m := range n.Members {
		resp, err := m.Client().Status(rig.Bounded(t), m.Addr)
		require.NoError(t, err)
		n.mu.Lock()
		n.ids[strconv.FormatUint(resp.Header.MemberId, 16)] = m
		n.mu.Unlock()
	}
	return n
}

// relayPeers returns the address at which m's peers are to reach it.
func (n *network) relayPeers(t *testing.T, m *rig.Etcd) string {
	relay := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: m.PeerAddr})
	relay.FlushInterval, relay.ErrorLog = -1, log.New(io.Discard, "", 0)
	listener, err := net.Listen("tcp", rig.Addr(t))
	require.NoError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		go func() {
			for !n.parted(m, r.Header.Get("X-Server-From")) && wake.Sleep(ctx, 20*time.Millisecond) {
				continue
			}
			cancel()
		}()
		if r.URL.Path == "/leases" {
			wake.Sleep(ctx, time.Duration(n.renewalDelay.Load()))
		}
		if n.parted(m, r.Header.Get("X-Server-From")) {
			panic(http.ErrAbortHandler)
		}
		relay.ServeHTTP(w, r.WithContext(ctx))
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return listener.Addr().String()
}

func (n *network) parted(to *rig.Etcd, from string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.isolated[to] || n.isolated[n.ids[from]]
}

// isolate parts a member from its peers, while proxies still reach it.
func (n *network) isolate(m *rig.Etcd) (heal func()) {
	set := func(isolated bool) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.isolated[m] = isolated
	}
	set(true)
	return func() { set(false) }
}

// cutOff parts a member from everybody.
func (n *network) cutOff(m *rig.Etcd) (heal func()) {
	n.links[m].Cut()
	rejoin := n.isolate(m)
	return func() { rejoin(); n.links[m].Heal() }
}

// addrs returns where proxies reach these members.
func (n *network) addrs(members ...*rig.Etcd) (addrs []string) {
	for _, m := range members {
		addrs = append(addrs, n.links[m].Addr)
	}
	return addrs
}

// balancer returns a TCP balancer in front of these members.
func (n *network) balancer(t *testing.T, members ...*rig.Etcd) *rig.Link {
	balancer := rig.NewLink(t, "")
	balancer.Balance(n.addrs(members...)...)
	return balancer
}

func (n *network) besides(m *rig.Etcd) []*rig.Etcd {
	return slices.DeleteFunc(slices.Clone(n.Members), func(other *rig.Etcd) bool { return other == m })
}

// defragment starts a defragmentation through addr that lasts until finish is called.
// etcd cannot close its old database while a snapshot of it is left unread.
func defragment(t *testing.T, m *rig.Etcd, addr string) (finish func() error) {
	t.Helper()
	const window = 64 << 10
	_, err := m.Client().Put(rig.Bounded(t), "/ballast", strings.Repeat("x", 8*window))
	require.NoError(t, err)
	reading, stopReading := context.WithCancel(t.Context())
	t.Cleanup(stopReading)
	snapshot, err := pb.NewMaintenanceClient(rig.Conn(t, m.Addr, grpc.WithStaticStreamWindowSize(window))).Snapshot(reading, &pb.SnapshotRequest{})
	require.NoError(t, err)
	_, err = snapshot.Recv()
	require.NoError(t, err)

	begun := strings.Count(m.Log(), `"defragmenting"`)
	done, maintenance := make(chan error, 1), pb.NewMaintenanceClient(rig.Conn(t, addr))
	go func() {
		_, err := maintenance.Defragment(t.Context(), &pb.DefragmentRequest{})
		done <- err
	}()
	rig.Eventually(t, "the defragmentation to begin", func() bool { return strings.Count(m.Log(), `"defragmenting"`) > begun })
	return func() error {
		require.Empty(t, done, "the defragmentation was to last until now")
		stopReading()
		return <-done
	}
}

const (
	rootPassword = "the-root-password"
	// rootLogin is the lines by which a proxy logs in.
	rootLogin   = "username root\npassword " + rootPassword + "\n"
	cheapLogins = "--bcrypt-cost=4"
)
