package lease

import (
	"context"
	"fmt"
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

// client returns a new client's stream.
func (f *poolFixture) client() (_ *holder, leave func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	h := &holder{ctx: ctx}
	return h, func() { cancel(); f.leave(h) }
}

// ask returns where the outcome goes. A second outcome would close it twice.
func (f *poolFixture) ask(client *holder, id int64) <-chan error {
	done := make(chan error, 1)
	f.renew(client, id, func(resp *pb.LeaseKeepAliveResponse, err error) {
		assert.True(f.t, err != nil || resp.ID == id && (resp.TTL == 600 || id > 2), "lease %d got %v", id, resp)
		done <- err
		close(done)
	})
	return done
}

// askAsMany has each of n new clients ask for lease 1.
func (f *poolFixture) askAsMany(n int) (outcomes []<-chan error) {
	for range n {
		client, _ := f.client()
		outcomes = append(outcomes, f.ask(client, 1))
	}
	return outcomes
}

func (f *poolFixture) requireAnswers(outcomes []<-chan error) {
	for _, outcome := range outcomes {
		require.NoError(f.t, <-outcome)
	}
}

func (f *poolFixture) awaitStreams(n int64) {
	rig.Eventually(f.t, fmt.Sprint(n, " streams"), func() bool { return f.streams.Load() == n })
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
}

func TestRepeatsOfALateRenewalAreMergedAndTakeNoFurtherStream(t *testing.T) {
	t.Parallel()
	f := startPool(t)
	release := f.relay.Hold(keepAlive)
	client, _ := f.client()
	var outcomes []<-chan error
	for range maxInFlight {
		outcomes = append(outcomes, f.ask(client, 1))
	}
	release()
	f.requireAnswers(outcomes)
	require.Equal(t, 1, f.relay.Calls(keepAlive))
	require.EqualValues(t, 2, f.etcd.Metric("etcd_debugging_lease_renewed_total"), "the first, and one for all that came after it was sent")
}

func TestStreamsGrowToOneForEachWaitingClientAndShrinkAgain(t *testing.T) {
	t.Parallel()
	const clients = 10 * baseStreams
	f := startPool(t)
	release := f.relay.Hold(keepAlive)
	outcomes := f.askAsMany(clients)
	f.awaitStreams(clients)
	release()
	f.requireAnswers(outcomes)
	require.Equal(t, clients, f.relay.Calls(keepAlive))
	rig.Eventually(t, "the extra streams to close", func() bool { return f.streams.Load() <= baseStreams })
}

func TestAClientWithManyLeasesGetsAStreamForEachFullBatch(t *testing.T) {
	t.Parallel()
	f := startPool(t)
	release := f.relay.Hold(keepAlive)
	client, _ := f.client()
	var outcomes []<-chan error
	for id := range int64(maxInFlight) {
		outcomes = append(outcomes, f.ask(client, 1+id))
	}
	f.awaitStreams(maxInFlight / batchSize)
	release()
	f.requireAnswers(outcomes)
}

func TestStreamsDoNotGrowWhileEtcdAnswersNothing(t *testing.T) {
	t.Parallel()
	f := startPool(t)
	f.etcd.Freeze()
	rig.Eventually(t, "the loss to be noticed", func() bool { return f.up.Fault() != nil })
	outcomes := f.askAsMany(10 * baseStreams)
	require.Never(t, func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return f.queues[upstream.Credential{}].workers > baseStreams
	}, 10*reviewInterval, reviewInterval)
	f.etcd.Thaw()
	f.requireAnswers(outcomes)
}

func TestARenewalEndsWithItsClientOrItsPool(t *testing.T) {
	t.Parallel()
	f := startPool(t)
	f.etcd.Freeze()
	sent, leaveSent := f.client()
	left, stayed := []<-chan error{f.ask(sent, 1)}, f.askAsMany(2*baseStreams)
	queued, leaveQueued := f.client()
	left = append(left, f.ask(queued, 2))
	leaveSent()
	leaveQueued()
	for _, outcome := range left {
		require.ErrorIs(t, <-outcome, upstream.ErrUnreachable)
	}
	require.Empty(t, stayed[0])
	f.close()
	for _, outcome := range append(stayed, f.askAsMany(1)...) {
		require.ErrorIs(t, <-outcome, upstream.ErrUnreachable)
	}
	require.Empty(t, f.queues)
}
