package faults

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// narrowConn keeps gRPC from buffering megabytes for a stream that is not read.
func narrowConn(t *testing.T, addr string) *grpc.ClientConn {
	t.Helper()
	return rig.Conn(t, addr, grpc.WithStaticStreamWindowSize(64<<10), grpc.WithStaticConnWindowSize(1<<20))
}

// stall writes until a watch that is not being read has fallen behind.
func stall(t *testing.T, proxy *rig.Proxy, etcd *clientv3.Client) {
	t.Helper()
	awaitStatus(t, proxy, "a stalled watch to fall behind", func(s proxyStatus) bool {
		fill(t, etcd, 8, 64<<10)
		return s.CatchingUp > 0
	})
}

func TestAStalledStreamLosesNothingAndDelaysNobody(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	conn := narrowConn(t, proxy.Addr)
	stalled, neighbour := open(t.Context(), t, conn, wholePrefix(0)), open(t.Context(), t, conn, wholePrefix(0)).read()
	stranger := follow(t, proxy.Addr)
	write(t, direct)

	fill(t, direct, 100, 64<<10)
	neighbour.requireAll(direct)
	stranger.requireAll(direct)
	awaitStatus(t, proxy, "only the stalled watch to be behind", func(s proxyStatus) bool { return s.CatchingUp == 1 })
	require.EqualValues(t, 1, proxy.Metric("caddy_etcd_watches_catching_up"))

	stalled.read().requireAll(direct)
	awaitStatus(t, proxy, "it to be live again", func(s proxyStatus) bool { return s.CatchingUp == 0 })
}

func TestAStalledStreamIsToldWhenCompactionOvertakesIt(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	stalled := open(t.Context(), t, narrowConn(t, proxy.Addr), wholePrefix(0))
	write(t, direct)
	stall(t, proxy, direct)
	want := history(t, direct, stalled.from)
	rig.Compact(t, rig.Client(t, proxy.Addr), want[len(want)-1].Rev)

	ended := stalled.read().requireCompacted()
	require.NotEmpty(t, ended.events)
	ended.requireStartOf(t, want)
}

func TestCreatesWaitForAClientThatDoesNotRead(t *testing.T) {
	t.Parallel()
	const creates = 100_000
	proxy, direct := proxied(t, rig.ProxyOptions{})
	conn := narrowConn(t, proxy.Addr)
	greedy := openStream(t.Context(), t, conn)
	var sent atomic.Int64
	go func() {
		for i := range creates {
			if greedy.Send(createRequest(&pb.WatchCreateRequest{Key: fmt.Appendf(nil, "/idle/%032d", i)})) != nil {
				return
			}
			sent.Add(1)
		}
	}()
	neighbour := open(t.Context(), t, conn, wholePrefix(0)).read()
	write(t, rig.Client(t, proxy.Addr))
	rig.Eventually(t, "the sender to be held up while its neighbour goes on", func() bool {
		before := sent.Load()
		neighbour.advance()
		return sent.Load() == before && statusOf(t, proxy).Watches > 1000
	})
	require.Less(t, sent.Load(), int64(creates))
	require.Less(t, statusOf(t, proxy).Watches, int64(creates/2))
	open(rig.Bounded(t), t, conn, wholePrefix(0)).read().requireAll(direct)

	for id := range int64(creates) {
		resp, err := greedy.Recv()
		if err != nil || !resp.Created || resp.Canceled || resp.WatchId != id {
			require.FailNow(t, "a create was not acknowledged in its turn", "%d: %v, %v", id, resp, err)
		}
	}
	neighbour.requireAll(direct)
}

func TestSilenceOutlastsCaddysIdleTimeouts(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{
		Site:   wrapped,
		Global: "grace_period 100ms\nservers {\nprotocols h1 h2 h2c\ntimeouts {\nread_body_idle 500ms\nwrite_idle 500ms\n}\n}",
	})
	silent, stalled := follow(t, proxy.Addr), open(t.Context(), t, narrowConn(t, proxy.Addr), wholePrefix(0))
	lock := waitForLock(t, proxy, direct)
	stall(t, proxy, direct)
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	// These are a hundred paced writes, which take at least twice the timeouts.
	w := write(t, direct)
	for range 10 {
		w.advance()
	}

	silent.requireAll(direct)
	stalled.read().requireAll(direct)
	_, err := direct.Delete(rig.Bounded(t), "/lock/held")
	require.NoError(t, err)
	require.NoError(t, <-lock)
}

func TestOneConnectionCarriesAThousandStreams(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	conn, ctx := rig.Conn(t, proxy.Addr), rig.Bounded(t)
	followers := make([]*follower, 1000)
	for i := range followers {
		followers[i] = open(ctx, t, conn, wholePrefix(0)).read()
	}
	write(t, direct).stop()
	want := history(t, direct, followers[0].from)
	for _, f := range followers {
		f.requireEvents(want)
	}
}

func TestAWatchOverALimitIsRefusedAndItsStreamLivesOn(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{Handler: "max_watches 4\nmax_watches_per_stream 3"})
	idle := &pb.WatchCreateRequest{Key: []byte("/idle")}
	requireReply := func(f *follower, refusal string) {
		t.Helper()
		resp, err := ask(f.stream, idle)
		require.NoError(t, err)
		require.True(t, resp.Created)
		require.Equal(t, refusal != "", resp.Canceled)
		require.Contains(t, resp.CancelReason, refusal)
	}
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	first := open(ctx, t, rig.Conn(t, proxy.Addr), wholePrefix(0))
	requireReply(first, "")
	requireReply(first, "")
	requireReply(first, "max_watches_per_stream (3)")

	// The count is the handler's, and not one config's.
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	second := open(t.Context(), t, rig.Conn(t, proxy.Addr), idle)
	requireReply(second, "max_watches (4)")
	require.EqualValues(t, 2, proxy.Metric(`caddy_etcd_watch_cancels_total{reason="limit"}`))
	write(t, direct)
	first.read().requireAll(direct)

	hangUp()
	awaitStatus(t, proxy, "the closed stream's watches to go", func(s proxyStatus) bool { return s.Watches == 1 })
	requireReply(second, "")
}

func TestAStreamOverMaxStreamsIsRefusedUntilAnotherEnds(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{Handler: "max_streams 2"})
	conn := rig.Conn(t, proxy.Addr)
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	open(ctx, t, conn, wholePrefix(0))
	f := follow(t, proxy.Addr)
	write(t, rig.Client(t, proxy.Addr))

	_, err := ask(openStream(rig.Bounded(t), t, conn), wholePrefix(0))
	require.Equal(t, codes.ResourceExhausted, status.Code(err))
	require.ErrorContains(t, err, "max_streams (2)")
	hangUp()
	rig.Eventually(t, "a stream to be admitted", func() bool {
		_, err := ask(openStream(t.Context(), t, conn), wholePrefix(0))
		return err == nil
	})
	f.requireAll(direct)
}

func TestARequestOverMaxRequestSizeFailsAlone(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{Handler: "max_request_size 64KiB"})
	conn := rig.Conn(t, proxy.Addr)
	f := open(t.Context(), t, conn, wholePrefix(0)).read()
	write(t, direct)
	put := func(size int) error {
		_, err := pb.NewKVClient(conn).Put(rig.Bounded(t), &pb.PutRequest{Key: []byte("/large"), Value: make([]byte, size)})
		return err
	}

	require.Equal(t, codes.ResourceExhausted, status.Code(put(64<<10)))
	_, err := ask(openStream(rig.Bounded(t), t, conn), &pb.WatchCreateRequest{Key: []byte(strings.Repeat("k", 1<<20))})
	require.Equal(t, codes.ResourceExhausted, status.Code(err))
	require.NoError(t, put(63<<10))
	got, err := direct.Get(rig.Bounded(t), "/large")
	require.NoError(t, err)
	require.EqualValues(t, 1, got.Kvs[0].Version)
	f.requireAll(direct)
}
