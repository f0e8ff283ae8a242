package outlast

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
)

func TestOnlyAWriteOutlastsItsCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lasted := make(chan time.Duration, 1)
		stalled := calltest.Etcd(func(ctx context.Context, _ proto.Message) (proto.Message, error) {
			began := time.Now()
			<-ctx.Done()
			lasted <- time.Since(began)
			return nil, ctx.Err()
		})
		conn := new(calltest.Bench).Conn(stalled, Stage{})
		for path, want := range map[string]time.Duration{
			pb.KV_Put_FullMethodName:          time.Second + outcomeWait,
			pb.KV_Range_FullMethodName:        time.Second,
			v3lockpb.Lock_Lock_FullMethodName: time.Second,
		} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			require.Error(t, conn.Invoke(ctx, path, new(pb.PutRequest), new(pb.PutResponse)))
			require.Equal(t, want, <-lasted, path)
			cancel()
		}
	})
}
