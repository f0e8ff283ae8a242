// Package watch_test checks the Watch service on real processes, with etcd as
// the oracle.
package watch_test

import (
	"context"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var anySize = grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32))

// smallWindow stops a connection from buffering what its client has not read.
var smallWindow = grpc.WithStaticStreamWindowSize(64 << 10)

// A server is etcd or a proxy, through raw stubs, which hide nothing.
type server struct {
	t    *testing.T
	ctx  context.Context
	conn *grpc.ClientConn
	pb.KVClient
	pb.LeaseClient
}

func dial(t *testing.T, addr string, opts ...grpc.DialOption) *server {
	conn := rig.Conn(t, addr, opts...)
	return &server{t, rig.Bounded(t), conn, pb.NewKVClient(conn), pb.NewLeaseClient(conn)}
}

func startPair(t *testing.T, etcdFlags ...string) (*rig.Etcd, *rig.Proxy) {
	etcd := rig.StartEtcd(t, etcdFlags...)
	return etcd, rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
}

// put returns the revision of the write.
func (s *server) put(key, value string) int64 {
	s.t.Helper()
	resp, err := s.Put(s.ctx, &pb.PutRequest{Key: []byte(key), Value: []byte(value)})
	require.NoError(s.t, err)
	return resp.Header.Revision
}

func (s *server) txn(ops ...*pb.RequestOp) int64 {
	s.t.Helper()
	resp, err := s.Txn(s.ctx, &pb.TxnRequest{Success: ops})
	require.NoError(s.t, err)
	return resp.Header.Revision
}

func (s *server) compact(rev int64) {
	s.t.Helper()
	_, err := s.Compact(s.ctx, &pb.CompactionRequest{Revision: rev, Physical: true})
	require.NoError(s.t, err)
}

func putOp(key, value string, lease int64) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{
		RequestPut: &pb.PutRequest{Key: []byte(key), Value: []byte(value), Lease: lease},
	}}
}

func deleteOp(key, end string) *pb.RequestOp {
	return &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{
		RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte(key), RangeEnd: []byte(end)},
	}}
}

type create = pb.WatchCreateRequest

type stream struct {
	t *testing.T
	pb.Watch_WatchClient
}

func (s *server) watch() stream {
	s.t.Helper()
	call, err := pb.NewWatchClient(s.conn).Watch(s.ctx)
	require.NoError(s.t, err)
	return stream{s.t, call}
}

func createRequest(c *create) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: c}}
}

func cancelRequest(id int64) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}}
}

func progressRequest() *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
}

func (s stream) send(req *pb.WatchRequest) {
	s.t.Helper()
	require.NoError(s.t, s.Send(req))
}

func (s stream) next() *pb.WatchResponse {
	s.t.Helper()
	resp, err := s.Recv()
	require.NoError(s.t, err)
	return resp
}

// create needs a stream on which nothing else is due.
func (s stream) create(c *create) stream {
	s.t.Helper()
	s.send(createRequest(c))
	resp := s.next()
	require.True(s.t, resp.Created && !resp.Canceled, "not an acknowledgement: %v", resp)
	return s
}

// events reads until n events have come.
func (s stream) events(n int) []*mvccpb.Event {
	s.t.Helper()
	var events []*mvccpb.Event
	for len(events) < n {
		resp := s.next()
		require.False(s.t, resp.Canceled, "cancelled: %v", resp)
		events = append(events, resp.Events...)
	}
	require.Equal(s.t, n, len(events))
	return events
}

func requireSame[M proto.Message](t *testing.T, etcd, proxy []M, what string) {
	t.Helper()
	for i := range min(len(etcd), len(proxy)) {
		if !proto.Equal(etcd[i], proxy[i]) {
			t.Fatalf("%s: item %d differs\netcd:  %.600s\nproxy: %.600s", what, i, prototext.Format(etcd[i]), prototext.Format(proxy[i]))
		}
	}
	require.Equal(t, len(etcd), len(proxy), "%s: the number of items", what)
}

// requireServesWatch writes through s, and sees the write on a watch.
func requireServesWatch(s *server) {
	s.t.Helper()
	w := s.watch().create(&create{Key: []byte("k")})
	rev := s.put("k", "v")
	kv := w.events(1)[0].Kv
	require.Equal(s.t, rev, kv.ModRevision)
	require.Equal(s.t, "v", string(kv.Value))
}
