package faults

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// defaultIdentity gives an etcd the cluster and member IDs of one with no flags. A
// lone member never dials its own peer URL.
var defaultIdentity = []string{
	"--name=default", "--initial-advertise-peer-urls=http://localhost:2380", "--initial-cluster=default=http://localhost:2380", cheapLogins,
}

// callsOn counts what a client or a mirror asks of a member. It leaves out the reads and
// the refused watch by which a connection proves itself.
func callsOn(m *rig.Etcd) (calls float64) {
	for _, method := range []string{"Put", "Txn", "Authenticate", "Snapshot", "MemberList", "LeaseGrant", "LeaseRevoke", "LeaseKeepAlive", "Lock", "Campaign"} {
		calls += m.Metric(fmt.Sprintf(`grpc_server_started_total{grpc_method=%q}`, method))
	}
	return calls
}

// requireRefusal requires that a write fails without having been sent.
func requireRefusal(t *testing.T, proxy *rig.Proxy) {
	t.Helper()
	_, err := pb.NewKVClient(rig.Conn(t, proxy.Addr)).Put(rig.Bounded(t), &pb.PutRequest{Key: []byte("/astray")})
	require.Equal(t, codes.Unavailable, status.Code(err), "%v", err)
	require.False(t, proxy.Ready())
}

func awaitReason(t *testing.T, proxy *rig.Proxy, text string) {
	t.Helper()
	awaitStatus(t, proxy, "the reason to hold "+text, func(s proxyStatus) bool { return strings.Contains(s.Reason, text) })
}

func TestAnAdvertisedAddressDoesNotLeadToAnEtcdWithTheSameIDs(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		writes int
		auth   bool
		reason string
	}{
		"with no history":      {reason: "its history proves nothing"},
		"with other history":   {writes: 5, reason: "its history is not the mirror's"},
		"with auth on in both": {writes: 5, auth: true, reason: "its history proves nothing"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			theirs := rig.StartEtcd(t, defaultIdentity...)
			ours := rig.StartEtcd(t, append([]string{"--advertise-client-urls=http://" + theirs.Addr}, defaultIdentity...)...)
			fill(t, theirs.Client(), 20, 0)
			rev := max(1, fill(t, ours.Client(), c.writes, 0))
			options, config := rig.ProxyOptions{Endpoints: []string{ours.Addr}}, clientv3.Config{}
			if c.auth {
				rig.EnableAuth(t, theirs.Client(), rootPassword)
				rig.EnableAuth(t, ours.Client(), rootPassword)
				options.Cluster = rootLogin
				config.Username, config.Password = "root", rootPassword
			}
			before := callsOn(theirs)
			proxy := rig.StartProxy(t, options)
			awaitStatus(t, proxy, "the member list", func(s proxyStatus) bool { return len(s.Members) == 1 })

			ours.Kill()
			awaitReason(t, proxy, c.reason)
			requireRefusal(t, proxy)
			ours.Start()
			proxy.WaitReady()
			config.Endpoints = []string{proxy.Addr}
			require.Equal(t, rev+1, fill(t, rig.ClientWith(t, config), 1, 0))
			require.Equal(t, before, callsOn(theirs))
			require.Zero(t, statusOf(t, proxy).Reseeds)
		})
	}
}

func TestAPutThatItsOwnRevisionDeletesDoesNotMakeTheClusterAStranger(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	nested := func(op clientv3.Op) clientv3.Op { return clientv3.OpTxn(nil, []clientv3.Op{op}, nil) }
	resp, err := direct.Txn(rig.Bounded(t)).Then(nested(clientv3.OpPut("k", "v")), nested(clientv3.OpDelete("k"))).Commit()
	require.NoError(t, err)
	awaitStatus(t, proxy, "the mirror to have it", func(s proxyStatus) bool { return s.Revision == resp.Header.Revision })

	// The first call of its kind needs a new connection.
	_, err = pb.NewMaintenanceClient(rig.Conn(t, proxy.Addr)).Hash(rig.Bounded(t), &pb.HashRequest{})
	require.NoError(t, err)
}

func TestALearnedAddressServesOnlyUntilAGivenOneAnswers(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		size int
		auth bool
	}{"a lone member": {size: 1}, "three members": {size: 3}, "three members with auth on": {size: 3, auth: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			etcd := rig.Cluster(t, c.size, rig.EtcdOptions{Flags: []string{cheapLogins}})
			given := rig.NewLink(t, etcd.Members[0].Addr)
			options, config := rig.ProxyOptions{Endpoints: []string{given.Addr}}, clientv3.Config{}
			// The last put is gone, and so is all history.
			fill(t, etcd.Client(), 3, 0)
			deleted, err := etcd.Client().Delete(rig.Bounded(t), prefix+"fill/2")
			require.NoError(t, err)
			rig.Compact(t, etcd.Client(), deleted.Header.Revision)
			if c.auth {
				rig.EnableAuth(t, etcd.Client(), rootPassword)
				options.Cluster = rootLogin
				config.Username, config.Password = "root", rootPassword
			}
			proxy := rig.StartProxy(t, options)
			inUse(t, proxy, etcd)
			config.Endpoints = []string{proxy.Addr}
			client := rig.ClientWith(t, config)
			usingGiven := func() bool {
				log := proxy.Log()
				last, _, _ := strings.Cut(log[strings.LastIndex(log, "using a member"):], "\n")
				return strings.Contains(last, given.Addr)
			}

			given.Cut()
			rig.Eventually(t, "a learned address to be used", func() bool { return !usingGiven() })
			w := write(t, client)
			given.Heal()
			rig.Eventually(t, "the given address to be used again", usingGiven)
			w.advance()
			require.Zero(t, statusOf(t, proxy).Reseeds)
		})
	}
}

func TestAnEtcdAtOneGivenAddressIsNotFollowedWhileOursIsDown(t *testing.T) {
	t.Parallel()
	n, theirs := startNetwork(t, 3), rig.StartEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: n.addrs(n.Members...)})
	f := follow(t, proxy.Addr)
	for _, m := range n.Members {
		m.Kill()
	}
	n.links[n.Members[0]].Retarget(theirs.Addr)
	awaitReason(t, proxy, "it is not the cluster that the proxy serves")
	requireRefusal(t, proxy)

	n.Start()
	write(t, rig.Client(t, proxy.Addr))
	f.requireAll(n.Client())
	// A proxy that starts now goes by the most addresses.
	late := rig.StartProxy(t, rig.ProxyOptions{Endpoints: n.addrs(n.Members...)})
	fill(t, rig.Client(t, late.Addr), 1, 0)
	require.Zero(t, callsOn(theirs))
}

func TestAClusterThatReplacesOursAtMostAddressesIsFollowed(t *testing.T) {
	t.Parallel()
	old, successor := startNetwork(t, 3), rig.Cluster(t, 3, rig.EtcdOptions{})
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: old.addrs(old.Members...)})
	inUse(t, proxy, old.EtcdCluster)
	f := follow(t, proxy.Addr)
	for i, m := range old.Members {
		m.Kill()
		if i > 0 {
			old.links[m].Retarget(successor.Members[i].Addr)
		}
	}
	f.requireCompacted()
	requireRelists(t, proxy, successor.Client())
}

// standbyBlock has a proxy remember its cluster's members across restarts.
func standbyBlock(t *testing.T) string {
	return fmt.Sprintf("standby {\nname spare\nclient_url http://%s\npeer_url http://%s\n}\n", rig.Addr(t), rig.Addr(t))
}

func awaitRemembered(t *testing.T, proxy *rig.Proxy, addr string) {
	t.Helper()
	rig.Eventually(t, "the members to be remembered", func() bool {
		files, _ := filepath.Glob(filepath.Join(proxy.DataDir, "etcd", "members", "*.json"))
		if len(files) == 0 {
			return false
		}
		stored, _ := os.ReadFile(files[0])
		return strings.Contains(string(stored), addr)
	})
}

func TestARememberedAddressIsUsedOnlyIfItsMemberAnswers(t *testing.T) {
	t.Parallel()
	n, theirs := startNetwork(t, 2), rig.StartEtcd(t)
	given := rig.NewLink(t, n.Members[0].Addr)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{given.Addr}, Cluster: standbyBlock(t)})
	awaitRemembered(t, proxy, n.links[n.Members[1]].Addr)
	proxy.Kill()
	given.Cut()
	for _, link := range n.links {
		link.Retarget(theirs.Addr)
	}
	proxy.Restart()
	awaitReason(t, proxy, "is not the one listed")
	requireRefusal(t, proxy)

	n.links[n.Members[1]].Retarget(n.Members[1].Addr)
	proxy.WaitReady()
	require.Zero(t, callsOn(theirs))

	// A release that stored no IDs has left the URLs alone.
	proxy.Kill()
	require.NoError(t, os.RemoveAll(filepath.Join(proxy.DataDir, "etcd", "member-ids")))
	n.links[n.Members[0]].Retarget(n.Members[0].Addr)
	proxy.Restart()
	requireRelists(t, proxy, n.Client())
}

func TestAListedAddressCannotTakeThePasswordOffTLS(t *testing.T) {
	t.Parallel()
	cert, key, roots := rig.SelfSigned(t, "etcd")
	etcd := rig.NewCluster(t, 2, rig.EtcdOptions{
		Flags: []string{"--cert-file=" + cert, "--key-file=" + key, cheapLogins}, ClientTLS: &tls.Config{RootCAs: roots},
	})
	plainAddr, second := rig.Addr(t), etcd.Members[1]
	plain, given := rig.NewLink(t, plainAddr), rig.NewLink(t, etcd.Members[0].Addr)
	sent := plain.Record()
	etcd.Members[0].Flags = []string{"--advertise-client-urls=https://" + given.Addr}
	second.Flags = []string{"--listen-client-urls=https://" + second.Addr + ",http://" + plainAddr, "--advertise-client-urls=http://" + plain.Addr}
	etcd.Start()
	rig.EnableAuth(t, etcd.Client(), rootPassword)
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{"https://" + given.Addr}, Cluster: rootLogin + standbyBlock(t), Env: []string{"SSL_CERT_FILE=" + cert},
	})
	awaitRemembered(t, proxy, plain.Addr)

	sever(given)
	awaitReason(t, proxy, "does not answer")
	requireRefusal(t, proxy)
	proxy.Restart()
	requireRefusal(t, proxy)
	given.Heal()
	proxy.WaitReady()
	require.NotContains(t, sent(), rootPassword)
}
