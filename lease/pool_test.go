package lease

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/upstream/upstreamtest"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const keepAlive = pb.Lease_LeaseKeepAlive_FullMethodName

// A poolFixture is a pool in front of an etcd that has leases 1 and 2.
type poolFixture struct {
	*pool
	t     *testing.T
	etcd  *rig.Etcd
	relay *rig.Relay
}

func startPool(t *testing.T) *poolFixture {
	f := &poolFixture{t: t, etcd: rig.StartEtcd(t)}
	f.relay = rig.NewRelay(t, f.etcd.Addr)
	f.pool = newPool(upstreamtest.Connect(t, f.relay.Addr))
	t.Cleanup(f.close)
	for id := range int64(2) {
		_, err := pb.NewLeaseClient(f.up.Callers()).LeaseGrant(t.Context(), &pb.LeaseGrantRequest{ID: id + 1, TTL: 600})
		require.NoError(t, err)
	}
	return f
}

// client returns the context of a new client's stream.
func (f *poolFixture) client() (context.Context, context.CancelFunc) {
	return context.WithCancel(f.t.Context())
}

// ask returns where the outcome goes. A second outcome would close it twice.
func (f *poolFixture) ask(client context.Context, id int64) <-chan error {
	done := make(chan error, 1)
	f.renew(upstream.Credential{}, renewal{ctx: client, id: id, finish: func(resp *pb.LeaseKeepAliveResponse, err error) {
		assert.True(f.t, err != nil || resp.ID == id && resp.TTL == 600, "lease %d got %v", id, resp)
		done <- err
		close(done)
	}})
	return done
}

func (f *poolFixture) countLanes() (shared, own int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for route, lanes := range f.lanes {
		if route.client == nil {
			shared += len(lanes)
		} else {
			own += len(lanes)
		}
	}
	return shared, own
}

func TestEachRenewalIsAnsweredOnceAcrossARestart(t *testing.T) {
	t.Parallel()
	f := startPool(t)
	var clients sync.WaitGroup
	restarted := make(chan struct{})
	for i := range int64(50) {
		clients.Go(func() {
			client, leave := f.client()
			defer leave()
			assert.NoError(t, <-f.ask(client, 1+i%2))
			across := f.ask(client, 1)
			<-restarted
			assert.NoError(t, <-f.ask(client, 2))
			assert.NoError(t, <-across)
		})
	}
	rig.Eventually(t, "a stream to open", func() bool { return f.streams.Load() > 0 })
	f.etcd.Restart()
	close(restarted)
	clients.Wait()
	shared, _ := f.countLanes()
	require.LessOrEqual(t, shared, maxLanes)
}

func TestALoneLateRenewalKeepsItsStreamToItself(t *testing.T) {
	t.Parallel()
	f := startPool(t)
	release := f.relay.Hold(keepAlive)
	late := f.ask(t.Context(), 1)
	rig.Eventually(t, "the lane to become its client's", func() bool { shared, own := f.countLanes(); return shared == 0 && own == 1 })
	release()
	require.NoError(t, <-late)
	require.Equal(t, 1, f.relay.Calls(keepAlive))
	rig.Eventually(t, "the lane to close", func() bool { return f.streams.Load() == 0 })
}

func TestClientsBehindALateRenewalGetStreamsOfTheirOwn(t *testing.T) {
	t.Parallel()
	const clients = 3 * maxLanes
	f := startPool(t)
	release := f.relay.Hold(keepAlive)
	var outcomes []<-chan error
	for range clients {
		client, leave := f.client()
		defer leave()
		outcomes = append(outcomes, f.ask(client, 1))
	}
	rig.Eventually(t, "each client to have a lane", func() bool { _, own := f.countLanes(); return own == clients })
	release()
	for _, outcome := range outcomes {
		require.NoError(t, <-outcome)
	}
}

func TestARenewalEndsWithItsClientOrItsPool(t *testing.T) {
	t.Parallel()
	f := startPool(t)
	f.etcd.Freeze()
	client, leave := f.client()
	left, stayed := f.ask(client, 1), f.ask(t.Context(), 2)
	leave()
	require.ErrorIs(t, <-left, upstream.ErrUnreachable)
	require.Empty(t, stayed)
	f.close()
	require.ErrorIs(t, <-stayed, upstream.ErrUnreachable)
	require.ErrorIs(t, <-f.ask(t.Context(), 1), upstream.ErrUnreachable)
}
