package forward

import (
	"context"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/test/bufconn"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
)

// An etcd is a gRPC server in this process.
type etcd struct {
	pb.UnimplementedKVServer
	conn *grpc.ClientConn
}

func startEtcd(t *testing.T) *etcd {
	e, listener := new(etcd), bufconn.Listen(1<<20)
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		if method, _ := grpc.MethodFromServerStream(stream); method != "/etcdserverpb.Later/Echo" {
			return rpctypes.ErrGRPCNotCapable
		}
		for req := new(pb.PutRequest); stream.RecvMsg(req) == nil; {
			_ = stream.SendMsg(req)
		}
		return rpctypes.ErrGRPCStopped
	}))
	pb.RegisterKVServer(server, e)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	var err error
	e.conn, err = grpc.NewClient("passthrough:///etcd", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	require.NoError(t, err)
	t.Cleanup(func() { _ = e.conn.Close() })
	return e
}

func (e *etcd) Callers() grpc.ClientConnInterface { return e.conn }

func (*etcd) InvokeAt(context.Context, *pb.Member, string, any, any, ...grpc.CallOption) error {
	return rpctypes.ErrGRPCMemberNotFound
}

func (*etcd) Put(ctx context.Context, req *pb.PutRequest) (*pb.PutResponse, error) {
	token := metadata.ValueFromIncomingContext(ctx, "token")
	return &pb.PutResponse{PrevKv: &mvccpb.KeyValue{Key: req.Key, Value: []byte(token[0])}}, nil
}

func TestEtcdGetsTheRequestWithTheCallersToken(t *testing.T) {
	conn := (&calltest.Bench{Namespace: "/ns/"}).Conn(To(startEtcd(t)))
	resp, err := pb.NewKVClient(conn).Put(metadata.AppendToOutgoingContext(t.Context(), "token", "t.1"), &pb.PutRequest{Key: []byte("k")})
	require.NoError(t, err)
	require.Equal(t, "/ns/k", string(resp.PrevKv.Key))
	require.Equal(t, "t.1", string(resp.PrevKv.Value))
}

func TestStreamsThatEtcdEndsInMidRequestLeaveTheBudgetEmpty(t *testing.T) {
	conn, large := new(calltest.Bench).Conn(To(startEtcd(t))), &pb.PutRequest{Value: make([]byte, 600<<10)}
	for range 100 {
		_ = conn.Invoke(t.Context(), "/etcdserverpb.Later/Refuse", large, new(pb.PutResponse))
	}
	_, err := pb.NewKVClient(conn).Put(metadata.AppendToOutgoingContext(t.Context(), "token", "t.1"), large)
	require.NoError(t, err)
}

func TestAMethodOfALaterEtcdPassesBothWays(t *testing.T) {
	stream, err := new(calltest.Bench).Conn(To(startEtcd(t))).NewStream(t.Context(), &grpc.StreamDesc{}, "/etcdserverpb.Later/Echo")
	require.NoError(t, err)
	echo := new(pb.PutRequest)
	for _, key := range []string{"a", "b"} {
		require.NoError(t, stream.SendMsg(&pb.PutRequest{Key: []byte(key)}))
		require.NoError(t, stream.RecvMsg(echo))
		require.Equal(t, key, string(echo.Key))
	}
	require.NoError(t, stream.CloseSend())
	require.ErrorIs(t, stream.RecvMsg(echo), rpctypes.ErrGRPCStopped)
}
