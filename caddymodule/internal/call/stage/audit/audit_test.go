package audit

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// history is a mirror whose revision 9 has these changes. Each key had the lease 7.
type history []mirror.Change

func deletes(n int) (h history) {
	for i := range n {
		h = append(h, mirror.Change{Rev: 9, Key: fmt.Appendf(nil, "k%04d", i), Deleted: true})
	}
	return h
}

func (history) Floor() int64                              { return 8 }
func (h history) Latest(context.Context) (history, error) { return h, nil }
func (history) Covers([]byte, []byte) bool                { return true }

func (h history) ReadPage(into *mirror.Page, _, _ int64) error {
	into.Changes = h
	return nil
}

func (history) Previous(changes []mirror.Change) ([][]byte, error) {
	row, err := proto.Marshal(&mvccpb.KeyValue{Lease: 7})
	return slices.Repeat([][]byte{row}, len(changes)), err
}

var header = &pb.ResponseHeader{Revision: 9}

func audited(h history, etcd call.Handler) (grpc.ClientConnInterface, *observer.ObservedLogs) {
	core, logs := observer.New(zap.InfoLevel)
	return new(calltest.Bench).Conn(etcd, Log{To: zap.New(core)}, Witness[history]{h}), logs
}

func TestOnlyWritesAreLoggedAndRefusedOnesToo(t *testing.T) {
	conn, logs := audited(nil, calltest.Etcd(func(context.Context, proto.Message) (proto.Message, error) {
		return nil, rpctypes.ErrGRPCPermissionDenied
	}))
	_, _ = pb.NewKVClient(conn).Range(t.Context(), &pb.RangeRequest{Key: []byte("read")})
	_, _ = pb.NewKVClient(conn).Put(t.Context(), &pb.PutRequest{Key: []byte("k\xff"), Value: []byte("secret")})

	require.Equal(t, 1, logs.Len())
	entry := logs.All()[0].ContextMap()
	require.Equal(t, "PermissionDenied", entry["code"])
	require.ElementsMatch(t, []string{`k\xff`}, entry["keys"])
	require.NotContains(t, fmt.Sprint(entry), "secret")
}

func TestALargeDeleteTakesSeveralEntries(t *testing.T) {
	conn, logs := audited(deletes(1500), calltest.Answers(&pb.DeleteRangeResponse{Header: header, Deleted: 1500}))
	_, err := pb.NewKVClient(conn).DeleteRange(t.Context(), &pb.DeleteRangeRequest{Key: []byte("k"), RangeEnd: []byte("l")})
	require.NoError(t, err)

	require.Equal(t, 2, logs.Len())
	first, second := logs.All()[0].ContextMap(), logs.All()[1].ContextMap()
	require.Len(t, first["deleted"], 1000)
	require.Len(t, second["deleted"], 500)
	require.Contains(t, second["deleted"], "k1499")
	require.NotContains(t, second, "truncated")
}

func TestAnUnlockIsLoggedAsADeleterOnlyIfItWasOne(t *testing.T) {
	for deleted := range int64(2) {
		conn, logs := audited(deletes(1), calltest.Etcd(func(_ context.Context, req proto.Message) (proto.Message, error) {
			require.Equal(t, "k0000", string(req.(*pb.DeleteRangeRequest).Key))
			return &pb.DeleteRangeResponse{Header: header, Deleted: deleted}, nil
		}))
		resp, err := v3lockpb.NewLockClient(conn).Unlock(t.Context(), &v3lockpb.UnlockRequest{Key: []byte("k0000")})
		require.NoError(t, err)
		require.True(t, proto.Equal(&v3lockpb.UnlockResponse{Header: header}, resp))

		entry := logs.All()[0].ContextMap()
		require.Equal(t, "Lock/Unlock", entry["method"])
		require.Equal(t, deleted == 1, entry["deleted"] != nil)
	}
}

func TestARevokeIsUnsureAndNamesOnlyItsOwnLeasesKeys(t *testing.T) {
	conn, logs := audited(deletes(2), calltest.Answers(&pb.LeaseRevokeResponse{Header: header}))
	for _, id := range []int64{7, 8} {
		_, err := pb.NewLeaseClient(conn).LeaseRevoke(t.Context(), &pb.LeaseRevokeRequest{ID: id})
		require.NoError(t, err)
	}
	own, other := logs.All()[0].ContextMap(), logs.All()[1].ContextMap()
	require.Len(t, own["deleted"], 2)
	require.Equal(t, true, own["unsure"])
	require.NotContains(t, other, "deleted")
}
