package namespace

import (
	"bytes"
	"context"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/receive"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

func kv(key string) *mvccpb.KeyValue {
	return &mvccpb.KeyValue{Key: []byte(key), Value: []byte("/ns/value"), ModRevision: 3}
}

func txnReply(prefix string) *pb.TxnResponse {
	ranged := &pb.RangeResponse{Kvs: []*mvccpb.KeyValue{kv(prefix + "a"), kv(prefix + strings.Repeat("b", 125))}, Count: 2}
	inner := &pb.TxnResponse{Responses: []*pb.ResponseOp{{Response: &pb.ResponseOp_ResponseRange{ResponseRange: ranged}}}}
	return &pb.TxnResponse{Header: &pb.ResponseHeader{Revision: 9}, Responses: []*pb.ResponseOp{
		{Response: &pb.ResponseOp_ResponseTxn{ResponseTxn: inner}},
		{Response: &pb.ResponseOp_ResponsePut{ResponsePut: &pb.PutResponse{PrevKv: kv(prefix + "c")}}},
	}}
}

func TestKeysGoInWithThePrefixAndComeOutWithout(t *testing.T) {
	var sent *pb.TxnRequest
	etcd := calltest.Etcd(func(_ context.Context, req proto.Message) (proto.Message, error) {
		sent = req.(*pb.TxnRequest)
		return txnReply("/ns/"), nil
	})
	conn := new(calltest.Bench).Bare(etcd, Stage{Prefix: "/ns/"}, receive.Read{})

	resp, err := pb.NewKVClient(conn).Txn(t.Context(), &pb.TxnRequest{Compare: []*pb.Compare{{Key: []byte("a"), RangeEnd: []byte{0}}}})
	require.NoError(t, err)
	require.Equal(t, "/ns/a", string(sent.Compare[0].Key))
	require.Equal(t, "/ns0", string(sent.Compare[0].RangeEnd))
	require.True(t, proto.Equal(txnReply(""), resp), resp)
}

func TestALeasesKeysOutsideTheNamespaceAreLeftOut(t *testing.T) {
	etcd := calltest.Answers(&pb.LeaseTimeToLiveResponse{TTL: 5, Keys: [][]byte{[]byte("/other/a"), []byte("/ns/b"), []byte("/ns")}})
	resp, err := pb.NewLeaseClient(new(calltest.Bench).Conn(etcd, Stage{Prefix: "/ns/"})).LeaseTimeToLive(t.Context(), &pb.LeaseTimeToLiveRequest{})
	require.NoError(t, err)
	require.Equal(t, [][]byte{[]byte("b")}, resp.Keys)
	require.EqualValues(t, 5, resp.TTL)
}

func TestEveryMessageOfAStreamIsStripped(t *testing.T) {
	etcd := func(_ context.Context, c *call.Call) (*call.Reply, error) {
		first := call.Paged(c.Method, call.Page(&v3electionpb.LeaderResponse{Kv: kv("/ns/1")}))
		first.Next = func() (*call.Reply, error) {
			return call.Paged(c.Method, call.Page(&v3electionpb.LeaderResponse{Kv: kv("/ns/2")})), nil
		}
		return first, nil
	}
	stream, err := v3electionpb.NewElectionClient(new(calltest.Bench).Conn(etcd, Stage{Prefix: "/ns/"})).Observe(t.Context(), &v3electionpb.LeaderRequest{})
	require.NoError(t, err)
	for _, want := range []string{"1", "2"} {
		resp, err := stream.Recv()
		require.NoError(t, err)
		require.Equal(t, want, string(resp.Kv.Key))
	}
	_, err = stream.Recv()
	require.ErrorIs(t, err, io.EOF)
}

func TestEveryBytesFieldOfAConfinedReplyIsAKeyOrAValue(t *testing.T) {
	seen := map[protoreflect.FullName]bool{}
	var check func(protoreflect.MessageDescriptor)
	check = func(kind protoreflect.MessageDescriptor) {
		if seen[kind.FullName()] {
			return
		}
		seen[kind.FullName()] = true
		for i := range kind.Fields().Len() {
			if field := kind.Fields().Get(i); field.Message() != nil {
				check(field.Message())
			} else if field.Kind() == protoreflect.BytesKind {
				require.Equal(t, field.Name() != "value", holdsKey(field), field.FullName())
			}
		}
	}
	for _, m := range call.All {
		if m.Has(call.Confined) {
			check(m.Response.Descriptor())
		}
	}
}

func FuzzStripUndoesThePrefix(f *testing.F) {
	seed, _ := proto.Marshal(txnReply(""))
	f.Add(seed)
	f.Add([]byte("\x92\x00\x02\x12\x00"))
	kind := new(pb.TxnResponse).ProtoReflect().Descriptor()
	f.Fuzz(func(t *testing.T, encoded []byte) {
		_, _ = Stage{Prefix: "/ns/"}.strip(bytes.Clone(encoded), kind) // Nothing may make it panic.
		want := new(pb.TxnResponse)
		if rpc.Unmarshal(encoded, want) != nil {
			return
		}
		stored := proto.CloneOf(want)
		require.NoError(t, protorange.Range(stored.ProtoReflect(), func(path protopath.Values) error {
			if m, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok {
				if row, ok := m.Interface().(*mvccpb.KeyValue); ok {
					row.Key = append([]byte("/ns/"), row.Key...)
				}
			}
			return nil
		}))
		stripped, err := Stage{Prefix: "/ns/"}.strip(call.Page(stored).ReadOnlyData(), kind)
		require.NoError(t, err)
		got := new(pb.TxnResponse)
		require.NoError(t, proto.Unmarshal(stripped, got))
		require.True(t, proto.Equal(want, got))
	})
}
