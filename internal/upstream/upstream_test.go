package upstream

import (
	"context"
	"fmt"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreTopFunction(contain.Spare)) }

func start(t *testing.T, cfg Config) *Upstream {
	u := New(zap.NewNop())
	u.Configure(cfg)
	run(t, u)
	return u
}

func run(t *testing.T, u *Upstream) {
	var running sync.WaitGroup
	running.Go(func() { u.Run(t.Context()) })
	t.Cleanup(running.Wait)
}

func running(t *testing.T, addr string) *Upstream {
	u := start(t, Config{Endpoints: []Endpoint{endpoint(t, addr)}})
	rig.Eventually(t, "etcd to be reached", func() bool { return u.Fault() == nil })
	return u
}

func TestStreamsGrowThePoolAndGiveTheirRoomBack(t *testing.T) {
	const limit, streams = 8, 40
	u := running(t, rig.StartEtcd(t, fmt.Sprint("--max-concurrent-streams=", limit)).Addr)
	ctx, cancel := context.WithCancel(t.Context())
	var calling sync.WaitGroup
	for range streams {
		calling.Go(func() {
			_, err := pb.NewLeaseClient(u.Callers()).LeaseKeepAlive(ctx)
			assert.NoError(t, err)
			_, err = pb.NewKVClient(u.Callers()).Put(ctx, &pb.PutRequest{Key: []byte("k")})
			assert.NoError(t, err)
		})
	}
	calling.Wait()
	count := func() (conns, calls int) {
		u.mu.Lock()
		defer u.mu.Unlock()
		for _, c := range u.conns.pools[waitingCalls].usable {
			conns, calls = conns+1, calls+c.calls
		}
		return conns, calls
	}
	conns, calls := count()
	require.Equal(t, streams, calls)
	require.InDelta(t, streams/(limit-reservedStreams), conns, 1)
	cancel()
	rig.Eventually(t, "the streams to be released", func() bool { _, calls := count(); return calls == 0 })
}

func TestCallsSurviveReconfigurationAndEndWithALostConnection(t *testing.T) {
	link := rig.NewLink(t, rig.StartEtcd(t).Addr)
	u := running(t, link.Addr)
	stream, err := pb.NewLeaseClient(u.Callers()).LeaseKeepAlive(t.Context())
	require.NoError(t, err)
	renew := func() error {
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: 1}) // Recv has the reason.
		_, err := stream.Recv()
		return err
	}
	for i := range 5 {
		u.Configure(Config{Endpoints: []Endpoint{endpoint(t, link.Addr)}, Username: fmt.Sprint("user", i), Password: "secret"})
		_, err := u.KV().Put(t.Context(), "k", "v")
		require.NoError(t, err)
		require.NoError(t, renew())
	}

	link.Cut()
	err = renew()
	require.Equal(t, codes.Unavailable, status.Code(err), "%v", err)
	require.NotErrorIs(t, err, ErrUnreachable, "it was sent, so it is not safe to send again")
	require.Error(t, u.Fault())
}
