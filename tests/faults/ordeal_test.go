package faults

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var ordealSeed = flag.Uint64("ordeal.seed", 1, "the order and the victims of the faults in the ordeal")

const (
	// recovery is how soon every call is answered once a quorum can be reached.
	recovery = 10 * time.Second
	// steady is how long a proxy must have been ready for a write to have to succeed.
	steady = 5 * time.Second
	// peerRoundTrip is between any two members, as between zones.
	peerRoundTrip = 10 * time.Millisecond
	// Each proxy has this many holders of a lease, with etcd's own client.
	ordealHolders = 100
	// That client gives a lease up after two thirds of its TTL without an answer, whatever the server.
	// The longest fault leaves no quorum for 10 s.
	ordealTTL = 21 * time.Second
	// shedder is the proxy that lets go of its clients when it has lost etcd.
	shedder = 1
)

// An ordeal is two proxies and their clients, in front of three members that suffer one
// fault after another.
type ordeal struct {
	t *testing.T
	*network
	proxies  []*rig.Proxy
	stranger *rig.Etcd
	workers  []*worker

	mu sync.Mutex
	// changedAt is when a fault last began or ended.
	changedAt time.Time
	// quorumSince is zero while no quorum can be reached.
	quorumSince time.Time
	// checkedAt holds when each proxy was last sent a write that had to succeed at once.
	checkedAt map[*rig.Proxy]time.Time
}

// A fault harms a member, and lasts until its result is called.
type fault struct {
	name string
	harm func(o *ordeal, m *rig.Etcd) (heal func())
}

var faults = []fault{
	{"cut off", func(o *ordeal, m *rig.Etcd) func() { return o.cutOff(m) }},
	{"parted from its peers", func(o *ordeal, m *rig.Etcd) func() { return o.isolate(m) }},
	{"frozen", func(_ *ordeal, m *rig.Etcd) func() { m.Freeze(); return m.Thaw }},
	{"restarted", func(_ *ordeal, m *rig.Etcd) func() { m.Kill(); return m.Start }},
	{"defragmented", func(o *ordeal, m *rig.Etcd) func() {
		leads, finish := m == o.Leader(), defragment(o.t, m, m.Addr)
		heal := sync.OnceFunc(func() { require.NoError(o.t, finish()) })
		if leads {
			// No member renews a lease until the leader has finished.
			time.Sleep(steady)
			o.noteChange()
			heal()
		}
		return heal
	}},
	{"succeeded by another etcd", (*ordeal).usurp},
	{"succeeded by another etcd, with the rest frozen", func(o *ordeal, m *rig.Etcd) func() {
		o.setQuorum(false)
		heal := o.usurp(m)
		for _, peer := range o.besides(m) {
			peer.Freeze()
		}
		for _, proxy := range o.proxies {
			awaitReason(o.t, proxy, "no member")
			requireRefusal(o.t, proxy)
		}
		for _, peer := range o.besides(m) {
			peer.Thaw()
		}
		o.setQuorum(true)
		return heal
	}},
}

func (o *ordeal) usurp(m *rig.Etcd) (heal func()) {
	m.Kill()
	o.links[m].Retarget(o.stranger.Addr)
	return func() {
		o.links[m].Retarget(m.Addr)
		o.links[m].Drop()
		m.Start()
	}
}

func TestClientsComeThroughAnOrdealOfFaults(t *testing.T) {
	t.Parallel()
	for i, name := range []string{"directly", "behind a balancer"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := startOrdeal(t, name != "directly")
			random := rand.New(rand.NewPCG(*ordealSeed, uint64(i)))
			followers := []*follower{follow(t, o.proxies[0].Addr), follow(t, o.proxies[1].Addr)}
			var holders []*rig.Holders
			for _, proxy := range o.proxies {
				holders = append(holders, rig.StartHolders(t, proxy.Addr, ordealHolders, ordealTTL))
			}
			stop := o.startClients()

			for _, next := range random.Perm(len(faults)) {
				victim, role := o.chooseVictim(random)
				t.Logf("%s: %s, %s, is %s", time.Now().Format(time.TimeOnly), victim.Name, role, faults[next].name)
				o.noteChange()
				heal := faults[next].harm(o, victim)
				o.awaitRecovery()
				o.noteChange()
				heal()
				victim.WaitReady()
			}
			o.awaitRecovery()
			stop()

			direct := o.Client()
			for _, f := range followers {
				f.requireAll(direct)
			}
			for _, h := range holders {
				require.Zero(t, h.Lost(o.Leader()))
			}
			queued, err := direct.Get(rig.Bounded(t), contestPrefix, clientv3.WithPrefix())
			require.NoError(t, err)
			require.Empty(t, queued.Kvs, "a lock or an election is held by nobody")
			require.Zero(t, callsOn(o.stranger))
			for _, proxy := range o.proxies {
				require.Zero(t, statusOf(t, proxy).Reseeds)
			}
		})
	}
}

func startOrdeal(t *testing.T, balanced bool) *ordeal {
	o := &ordeal{t: t, network: startNetwork(t, 3), stranger: rig.StartEtcd(t), checkedAt: map[*rig.Proxy]time.Time{}}
	for _, link := range o.peerLinks {
		link.SetRoundTrip(peerRoundTrip)
	}
	_, err := o.Client().Put(rig.Bounded(t), markerKey, "")
	require.NoError(t, err)
	endpoints := o.addrs(o.Members...)
	if balanced {
		// It checks nobody's health, which is the worst that a balancer can do.
		endpoints = []string{o.balancer(t, o.Members...).Addr}
	}
	o.proxies = []*rig.Proxy{
		rig.StartProxy(t, rig.ProxyOptions{Endpoints: endpoints, Cluster: "member_sync off", Handler: "shed_after off"}),
		shedder: rig.StartProxy(t, rig.ProxyOptions{Endpoints: endpoints, Cluster: "leases strict"}),
	}
	o.setQuorum(true)
	return o
}

func (o *ordeal) chooseVictim(random *rand.Rand) (_ *rig.Etcd, role string) {
	n := random.IntN(len(o.proxies) + 1)
	if n == len(o.proxies) {
		return o.Leader(), "the leader"
	}
	return inUse(o.t, o.proxies[n], o.EtcdCluster), fmt.Sprint("the member of proxy ", n)
}

func (o *ordeal) noteChange() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.changedAt = time.Now()
}

func (o *ordeal) setQuorum(reachable bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.changedAt, o.quorumSince = time.Now(), (time.Time{}); reachable {
		o.quorumSince = o.changedAt
	}
}

// waited is how long something that began then has had a quorum to serve it.
func (o *ordeal) waited(began time.Time) time.Duration {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.quorumSince.IsZero() {
		return 0
	}
	return min(time.Since(began), time.Since(o.quorumSince))
}

// awaitRecovery returns once every client has been served since the fault began, and each
// proxy's readiness has been put to the test. The fault is still there.
func (o *ordeal) awaitRecovery() {
	began := time.Now()
	unserved := slices.Clone(o.workers)
	rig.Eventually(o.t, "every client to be served", func() bool {
		unserved = slices.DeleteFunc(unserved, func(w *worker) bool {
			asked := w.lastServed.Load()
			if asked == nil || asked.Before(began) {
				return false
			}
			assert.Less(o.t, asked.Sub(began), recovery, "%s failed for too long", w.name)
			return true
		})
		return len(unserved) == 0
	})
	o.t.Logf("every client was served after %v", time.Since(began).Round(100*time.Millisecond))
	for _, proxy := range o.proxies {
		rig.Eventually(o.t, "a write to follow five seconds of readiness", func() bool {
			o.mu.Lock()
			defer o.mu.Unlock()
			return o.checkedAt[proxy].After(began)
		})
	}
}

// holdToReadiness has a new client write whenever the proxy has been ready for long enough.
// A write that meets a fault before anybody can know of it may have to be sent again.
func (o *ordeal) holdToReadiness(ctx context.Context, proxy *rig.Proxy) {
	var readySince time.Time
	for wake.Sleep(ctx, 200*time.Millisecond) {
		if !proxy.Ready() {
			readySince = time.Time{}
			continue
		}
		if readySince.IsZero() {
			readySince = time.Now()
		}
		if time.Since(readySince) < steady {
			continue
		}
		began := time.Now()
		err := writeAsNewClient(proxy.Addr)
		o.mu.Lock()
		if began.Sub(o.changedAt) >= steady {
			// etcd fails the writes that are under way at an election, which a busy machine causes.
			assert.True(o.t, err == nil || errors.Is(err, rpctypes.ErrTimeoutDueToLeaderFail), "a ready proxy failed a write: %v", err)
			o.checkedAt[proxy] = began
		}
		o.mu.Unlock()
		for err != nil && proxy.Ready() && assert.Less(o.t, o.waited(began), recovery, "a ready proxy fails writes: %v", err) {
			err = writeAsNewClient(proxy.Addr)
		}
	}
}

func writeAsNewClient(addr string) error {
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{addr}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), recovery)
	defer cancel()
	_, err = client.Put(ctx, prefix+"new", "")
	return err
}
