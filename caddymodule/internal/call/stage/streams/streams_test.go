package streams

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

type member struct{ leader context.Context }

func (member) Fault() error                                    { return nil }
func (m member) RequireLeader(context.Context) context.Context { return m.leader }

type idle struct{}

func (idle) Receive([]byte) error { return nil }
func (idle) Drained(bool)         {}
func (idle) Close(error)          {}

func TestAStreamHasItsRulesItsPlaceAndItsLeader(t *testing.T) {
	leader, depose := context.WithCancel(t.Context())
	opened := make(chan keyspace.Namespace, 1)
	stage := &Stage{Upstream: member{leader}, Max: 1, Open: new(atomic.Int64), Watch: func(s *rpc.Stream, opts watchproxy.WatchOptions) error {
		s.Consume(idle{})
		opened <- opts.Namespace
		return nil
	}}
	client := pb.NewWatchClient((&calltest.Bench{Namespace: "/ns/"}).Conn(nil, stage))
	ctx := metadata.AppendToOutgoingContext(t.Context(), rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	endOf := func(stream pb.Watch_WatchClient, err error) error {
		require.NoError(t, err)
		_, err = stream.Recv()
		return err
	}

	first, err := client.Watch(ctx)
	require.EqualValues(t, "/ns/", <-opened)
	require.ErrorContains(t, endOf(client.Watch(ctx)), "max_streams (1)")
	depose()
	require.ErrorIs(t, endOf(first, err), rpctypes.ErrGRPCNoLeader)
	require.ErrorIs(t, endOf(client.Watch(ctx)), rpctypes.ErrGRPCNoLeader)
	require.Zero(t, stage.Open.Load())
}
