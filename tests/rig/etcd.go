package rig

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// EtcdOptions apply to every member of a cluster.
type EtcdOptions struct {
	// Binary is etcd 3.4 or later. The default is Binary(tb, "etcd").
	Binary string
	// Flags come after the rig's own, and so override them.
	Flags []string
	// Fsync makes etcd sync its writes, as it does in production.
	Fsync bool
	// PeerRoundTrip puts a Link with that delay in front of each member's peer address.
	PeerRoundTrip time.Duration
	// ClientTLS makes the client URLs https, and is what the rig connects
	// with. Flags must then name the server's certificate and key.
	ClientTLS *tls.Config
}

// An EtcdCluster is a set of etcd members.
type EtcdCluster struct {
	Members []*Etcd

	tb      TB
	options EtcdOptions
}

// An Etcd is one member. Its fields are read at each start, so a test may
// change them while the member is down.
type Etcd struct {
	*Process
	Name string
	// Addr and PeerAddr are host:port.
	Addr     string
	PeerAddr string
	DataDir  string
	// Flags are for this member alone, and override the cluster's.
	Flags []string

	cluster *EtcdCluster
	// behindLink is the address that PeerAddr leads to, if that is a Link's.
	behindLink string
}

// StartEtcd starts a cluster of one member and waits until it serves.
func StartEtcd(tb TB, flags ...string) *Etcd {
	tb.Helper()
	return Cluster(tb, 1, EtcdOptions{Flags: flags}).Members[0]
}

// StartQuickEtcd is StartEtcd for a member that elects itself and logs users in fast.
func StartQuickEtcd(tb TB, flags ...string) *Etcd {
	tb.Helper()
	return StartEtcd(tb, append(QuickFlags(), flags...)...)
}

// QuickFlags returns the flags of StartQuickEtcd. They suit only a cluster of one.
func QuickFlags() []string {
	return []string{"--bcrypt-cost=4", "--heartbeat-interval=20", "--election-timeout=200"}
}

// Cluster starts n members and waits until all of them serve.
func Cluster(tb TB, n int, options EtcdOptions) *EtcdCluster {
	tb.Helper()
	c := NewCluster(tb, n, options)
	c.Start()
	return c
}

// NewCluster gives n members their addresses, and starts none of them.
func NewCluster(tb TB, n int, options EtcdOptions) *EtcdCluster {
	tb.Helper()
	if options.Binary == "" {
		options.Binary = Binary(tb, "etcd")
	}
	c := &EtcdCluster{tb: tb, options: options}
	for range n {
		c.newMember()
	}
	return c
}

func (c *EtcdCluster) newMember() *Etcd {
	c.tb.Helper()
	e := &Etcd{
		Name:     fmt.Sprintf("m%d", len(c.Members)),
		Addr:     Addr(c.tb),
		PeerAddr: Addr(c.tb),
		DataDir:  filepath.Join(c.tb.TempDir(), "data"),
		cluster:  c,
	}
	if c.options.PeerRoundTrip > 0 {
		link := NewLink(c.tb, e.PeerAddr)
		link.SetRoundTrip(c.options.PeerRoundTrip)
		e.behindLink, e.PeerAddr = e.PeerAddr, link.Addr
	}
	e.Process = newProcess(c.tb, "etcd "+e.Name, e.commandLine)
	c.Members = append(c.Members, e)
	return e
}

// Start starts every member that is down, and waits until all of them serve.
func (c *EtcdCluster) Start() {
	c.tb.Helper()
	for _, e := range c.Members {
		e.Start()
	}
	for _, e := range c.Members {
		e.WaitReady()
	}
}

// AddMember adds a voter to the running cluster and waits until it serves.
func (c *EtcdCluster) AddMember() *Etcd {
	c.tb.Helper()
	client := c.Leader().Client()
	e := c.newMember()
	// etcd refuses until its members have been connected for five seconds.
	Eventually(c.tb, "etcd to accept a new member", func() bool {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		added, err := client.MemberAdd(ctx, []string{e.peerURL()})
		if err != nil {
			return false
		}
		var peers []string
		for _, m := range added.Members {
			name := m.Name
			if m.ID == added.Member.ID {
				name = e.Name
			}
			peers = append(peers, name+"="+m.PeerURLs[0])
		}
		e.Flags = []string{"--initial-cluster-state=existing", "--initial-cluster=" + strings.Join(peers, ",")}
		return true
	})
	e.Start()
	e.WaitReady()
	return e
}

// Endpoints returns every member's client address, as host:port.
func (c *EtcdCluster) Endpoints() []string {
	addrs := make([]string, len(c.Members))
	for i, e := range c.Members {
		addrs[i] = e.Addr
	}
	return addrs
}

// Client returns a new client of all members.
func (c *EtcdCluster) Client() *clientv3.Client {
	c.tb.Helper()
	return tlsClient(c.tb, c.options.ClientTLS, c.Endpoints())
}

// Leader waits until exactly one running member says that it leads.
func (c *EtcdCluster) Leader() *Etcd {
	c.tb.Helper()
	var leaders []*Etcd
	Eventually(c.tb, "etcd to have one leader", func() bool {
		leaders = slices.DeleteFunc(slices.Clone(c.Members), func(e *Etcd) bool { return !e.leads() })
		return len(leaders) == 1
	})
	return leaders[0]
}

// Follower returns the first member that does not lead.
func (c *EtcdCluster) Follower() *Etcd {
	c.tb.Helper()
	leader := c.Leader()
	return c.Members[slices.IndexFunc(c.Members, func(e *Etcd) bool { return e != leader })]
}

// MoveLeader returns once another member leads, and that is to if etcd can manage it. clientOf
// gives a client of one member: (*Etcd).Client, unless auth is on.
func (c *EtcdCluster) MoveLeader(to *Etcd, clientOf func(*Etcd) *clientv3.Client) {
	c.tb.Helper()
	from := c.Leader()
	Eventually(c.tb, "the leader to move", func() bool {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		status, err := clientOf(to).Status(ctx, to.Addr)
		if err == nil {
			_, err = clientOf(from).MoveLeader(ctx, status.Header.MemberId)
		}
		return err == nil || c.Leader() != from
	})
}

// Besides returns the other members.
func (c *EtcdCluster) Besides(members ...*Etcd) []*Etcd {
	return slices.DeleteFunc(slices.Clone(c.Members), func(e *Etcd) bool { return slices.Contains(members, e) })
}

// Start starts the member if it is down. It does not wait, because a member
// cannot serve before a quorum has started.
func (e *Etcd) Start() {
	e.tb.Helper()
	if e.current.Load().done() {
		e.Restart()
	}
}

// WaitReady waits until the member is healthy, which takes a quorum.
func (e *Etcd) WaitReady() {
	e.tb.Helper()
	e.await("to be healthy", func() bool { return e.site().answers("/health") })
}

// Metric returns the sum of the samples that match name or name{label="value"}.
func (e *Etcd) Metric(name string) float64 {
	e.tb.Helper()
	return e.site().metric(e.tb, name)
}

// Client returns a new client of this member alone.
func (e *Etcd) Client() *clientv3.Client {
	e.tb.Helper()
	return tlsClient(e.tb, e.cluster.options.ClientTLS, []string{e.Addr})
}

func (e *Etcd) leads() bool {
	if !e.Running() {
		return false
	}
	page, ok := e.site().probe("/metrics")
	leader, err := sumMetric(page, "etcd_server_is_leader")
	return ok && err == nil && leader == 1
}

func (e *Etcd) site() site      { return site{e.Addr, e.cluster.options.ClientTLS} }
func (e *Etcd) peerURL() string { return "http://" + e.PeerAddr }

func (e *Etcd) commandLine() (env, argv []string) {
	c := e.cluster
	peers := make([]string, len(c.Members))
	for i, m := range c.Members {
		peers[i] = m.Name + "=" + m.peerURL()
	}
	argv = []string{
		c.options.Binary,
		"--name=" + e.Name,
		"--data-dir=" + e.DataDir,
		"--listen-client-urls=" + e.site().url(),
		"--advertise-client-urls=" + e.site().url(),
		"--listen-peer-urls=http://" + cmp.Or(e.behindLink, e.PeerAddr),
		"--initial-advertise-peer-urls=" + e.peerURL(),
		"--initial-cluster=" + strings.Join(peers, ","),
	}
	if !c.options.Fsync {
		argv = append(argv, "--unsafe-no-fsync")
	}
	return nil, slices.Concat(argv, c.options.Flags, e.Flags)
}
