package measure

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
)

func TestAWriteIsCountedWithTheKeysThatItWrites(t *testing.T) {
	var bench calltest.Bench
	var timed []string
	var wrote []int64
	conn := bench.Conn(calltest.Answers(&pb.TxnResponse{Header: &pb.ResponseHeader{Revision: 9}}), Stage{
		Heat:  &bench.Clients.Heat,
		Took:  func(method string, _ time.Duration) { timed = append(timed, method) },
		Wrote: func(rev int64, _ time.Time) { wrote = append(wrote, rev) },
	})
	get := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte("read")}}}
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("written")}}}
	for _, steps := range [][]*pb.RequestOp{{get, put}, {get}} {
		_, err := pb.NewKVClient(conn).Txn(t.Context(), &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("compared")}}, Success: steps})
		require.NoError(t, err)
	}
	_, err := v3lockpb.NewLockClient(conn).Lock(t.Context(), &v3lockpb.LockRequest{Name: []byte("written")})
	require.NoError(t, err)

	require.Equal(t, []string{"KV/Txn", "KV/Txn"}, timed)
	require.Equal(t, []int64{9}, wrote)
	require.EqualValues(t, 2, slices.Collect(bench.Clients.Statements())[0].Writes)
	var heat []string
	for _, key := range bench.Clients.Heat.Keys() {
		heat = append(heat, fmt.Sprint(key.Key, " ", key.Reads, " ", key.Writes))
	}
	require.ElementsMatch(t, []string{"read 1 0", "written 0 2"}, heat)
}
