package leases

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A holder keeps trying to renew one lease, each time on a new stream.
type holder struct {
	// lease belongs to the holder's goroutine until stop returns.
	*lease
	end  *ending
	via  atomic.Pointer[pb.LeaseClient]
	acks atomic.Int64
	lost atomic.Bool
	// stop lets the attempt under way finish.
	stop func()
}

// hold grants a lease through p. decorate, if set, changes each attempt's context.
func hold(t *testing.T, c *trio, p *rig.Proxy, key string, seconds int64, decorate func(context.Context) context.Context) *holder {
	t.Helper()
	h := &holder{lease: grant(t, rig.Client(t, p.Addr), seconds, key), end: watchEnd(t, c.Client(), key)}
	h.via.Store(new(pb.NewLeaseClient(rig.Conn(t, p.Addr))))
	ctx := t.Context()
	if decorate != nil {
		ctx = decorate(ctx)
	}
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for ; !stopped.Load(); time.Sleep(300 * time.Millisecond) {
			h.try(ctx)
		}
	})
	h.stop = func() { stopped.Store(true); running.Wait() }
	t.Cleanup(h.stop)
	return h
}

func (h *holder) try(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	asked := time.Now()
	stream, err := (*h.via.Load()).LeaseKeepAlive(ctx)
	if err != nil || stream.Send(&pb.LeaseKeepAliveRequest{ID: h.id}) != nil {
		return
	}
	resp, err := stream.Recv()
	// An attempt without a reply may have renewed the lease too.
	h.answered = time.Now()
	if err == nil && resp.TTL <= 0 {
		h.lost.Store(true)
	} else if err == nil {
		h.asked = asked
		h.acks.Add(1)
	}
}

func (h *holder) moveTo(t *testing.T, p *rig.Proxy) {
	h.via.Store(new(pb.NewLeaseClient(rig.Conn(t, p.Addr))))
}

// requireHeld waits for an attempt that starts after the call to be acknowledged.
func (h *holder) requireHeld(t *testing.T) {
	t.Helper()
	before := h.acks.Load()
	rig.Eventually(t, "a keep-alive to be answered", func() bool { return h.lost.Load() || h.acks.Load() >= before+2 })
	require.False(t, h.lost.Load(), "the holder was told that its lease is gone")
	require.False(t, h.end.happened(), "the holder's key is gone")
}

// requireEndOnTime stops the holders, whose leases must then end on time though
// the leader keeps moving.
func requireEndOnTime(t *testing.T, c *trio, holders ...*holder) {
	t.Helper()
	for _, h := range holders {
		h.stop()
	}
	for _, h := range holders {
		c.moveLeaderUntil(t, 3*time.Second, "the key to go", h.end.happened)
		h.requireOnTime(t, h.end.wait(t))
	}
}

func TestAHolderKeepsItsLeaseThroughElectionsAndBetweenProxies(t *testing.T) {
	t.Parallel()
	c := startTrio(t)
	first, second := startProxy(t, strict, c.Endpoints()...), startProxy(t, strict, c.Endpoints()...)
	h := hold(t, c, first, "key", 5, nil)

	for _, move := range []struct{ from, to *rig.Proxy }{{first, second}, {second, first}} {
		h.moveTo(t, move.to)
		c.moveLeaderUntil(t, 2*time.Second, "the former owner to let go", func() bool { return statusOf(t, move.from).Strict == 0 })
		h.requireHeld(t)
		require.EqualValues(t, 1, statusOf(t, move.to).Takeovers)
		require.EqualValues(t, 1, move.to.Metric("caddy_etcd_lease_takeovers_total"))
	}
	requireEndOnTime(t, c, h)
}

func TestHoldersThatKeepTryingKeepTheirLeasesThroughQuorumLoss(t *testing.T) {
	t.Parallel()
	const seconds = 5
	c := startTrio(t)
	p := startProxy(t, strict, c.Endpoints()...)
	holders := []*holder{hold(t, c, p, "patient", seconds, nil), hold(t, c, p, "requires-leader", seconds, clientv3.WithRequireLeader)}

	for _, outage := range []time.Duration{3 * time.Second, (seconds + 3) * time.Second} {
		// The leader must be among them, or it could expire the leases by itself.
		down := c.Besides(c.Besides(c.Leader())[0])
		for _, m := range down {
			m.Kill()
		}
		time.Sleep(outage)
		c.Start()
		for _, h := range holders {
			h.requireHeld(t)
		}
	}
	require.Zero(t, statusOf(t, p).Revoked)
}

func TestAHolderKeepsItsLeaseWhateverBefallsItsProxy(t *testing.T) {
	t.Parallel()
	const seconds = 8
	c := startTrio(t)
	link := rig.NewLink(t, c.Members[0].Addr)
	cutOff := startProxy(t, strict+"member_sync off", link.Addr)
	start := func() *rig.Proxy { return startProxy(t, strict, c.Endpoints()...) }
	frozen, killed, restarted, refuge := start(), start(), start(), start()
	movers := []*holder{hold(t, c, cutOff, "cut", seconds, nil), hold(t, c, frozen, "frozen", seconds, nil), hold(t, c, killed, "killed", seconds, nil)}
	stayer := hold(t, c, restarted, "restarted", seconds, nil)

	link.Cut()
	frozen.Freeze()
	killed.Kill()
	staleDeadline := time.Now().Add(seconds * time.Second)
	for _, h := range movers {
		h.moveTo(t, refuge)
	}
	restarted.Restart()
	stayer.moveTo(t, restarted) // A new connection spares the wait of gRPC's back-off.
	c.moveLeaderUntil(t, 3*time.Second, "the former owners' deadlines to pass", past(staleDeadline))

	link.Heal()
	frozen.Thaw()
	for _, p := range []*rig.Proxy{cutOff, frozen} {
		rig.Eventually(t, "a former owner to let go", func() bool { return statusOf(t, p).Strict == 0 })
		require.Zero(t, statusOf(t, p).Revoked)
	}
	all := append(movers, stayer)
	for _, h := range all {
		h.requireHeld(t)
	}
	requireEndOnTime(t, c, all...)
}
