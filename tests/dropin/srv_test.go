package dropin

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A nameServer has the SRV records that a test sets. They name etcd.test, which is loopback.
type nameServer struct {
	addr string

	mu sync.Mutex
	// ports is by the record's name.
	ports  map[string][]string
	broken bool
}

func startNameServer(t *testing.T) *nameServer {
	socket, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	n := &nameServer{addr: socket.LocalAddr().String(), ports: map[string][]string{}}
	var serving sync.WaitGroup
	serving.Go(func() { _ = dns.ActivateAndServe(nil, socket, n) })
	t.Cleanup(func() { _ = socket.Close(); serving.Wait() })
	return n
}

func (n *nameServer) set(service string, addrs ...string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	name := service + "._tcp.etcd.test."
	n.ports[name] = nil
	for _, addr := range addrs {
		n.ports[name] = append(n.ports[name], rig.Port(addr))
	}
}

func (n *nameServer) fail() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.broken = true
}

func (n *nameServer) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	n.mu.Lock()
	defer n.mu.Unlock()
	q, reply := query.Question[0], new(dns.Msg).SetReply(query)
	reply.Authoritative = true
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET}
	switch {
	case q.Name == "etcd.test.":
		if q.Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.IPv4(127, 0, 0, 1)}}
		}
	case n.broken:
		reply.Rcode = dns.RcodeServerFailure
	case len(n.ports[q.Name]) == 0:
		reply.Rcode = dns.RcodeNameError
	default:
		for _, text := range n.ports[q.Name] {
			number, _ := strconv.ParseUint(text, 10, 16) // It came from an address.
			reply.Answer = append(reply.Answer, &dns.SRV{Hdr: header, Target: "etcd.test.", Port: uint16(number)})
		}
	}
	_ = w.WriteMsg(reply)
}

func (n *nameServer) option(more string) string {
	return fmt.Sprintf("srv etcd.test {\nresolvers %s\n%s\n}\nmember_sync off\n", n.addr, more)
}

func TestTheProxyFollowsSRVRecords(t *testing.T) {
	cluster, names := newCluster(t, 3), startNameServer(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: names.option(""), NoWait: true})
	awaitReason(t, proxy, "no usable SRV record for _etcd-client-ssl._tcp.etcd.test or _etcd-client._tcp.etcd.test")

	names.set("_etcd-client", cluster.Members[0].Addr)
	proxy.WaitReady()
	client := rig.Client(t, proxy.Addr)
	watch := client.Watch(rig.Bounded(t), "a", clientv3.WithCreatedNotify())
	require.True(t, (<-watch).Created)

	cluster.Members[0].Kill()
	names.set("_etcd-client", cluster.Members[1].Addr)
	rig.Put(t, cluster.Leader().Client(), "a", "1")
	require.Len(t, (<-watch).Events, 1)
	require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))

	names.fail()
	rig.Eventually(t, "the failed lookup to be logged", func() bool { return logs(proxy.Process, "cannot look up _etcd-client") })
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	rig.Put(t, client, "a", "2")
	require.Len(t, (<-watch).Events, 1)
}

func TestWithTLSOnlyTheRecordsOfTLSAreUsed(t *testing.T) {
	plain, names, ca := newCluster(t, 1), startNameServer(t), rig.NewAuthority(t)
	secure := startSecureEtcd(t, ca)
	rig.Put(t, secure.Client(), "who", "secure")
	own := ca.Issue("proxy")
	names.set("_etcd-client-blue", plain.Members[0].Addr)
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Cluster: names.option("name blue") + fmt.Sprintf("tls {\nca %s\ncert %s\nkey %s\n}", ca.File, own.Cert, own.Key), NoWait: true,
	})
	awaitReason(t, proxy, "no usable SRV record for _etcd-client-ssl-blue._tcp.etcd.test")
	names.set("_etcd-client-ssl-blue", secure.Addr)
	proxy.WaitReady()
	require.Equal(t, "secure", valueOf(t, rig.Client(t, proxy.Addr), "who"))
}

func awaitReason(t *testing.T, proxy *rig.Proxy, want string) {
	t.Helper()
	rig.Eventually(t, "the status to say: "+want, func() bool { return strings.Contains(proxy.Reason(), want) })
}
