package upstream

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
)

// slowLogins tells of each login, and answers it once finish is closed.
type slowLogins struct {
	pb.UnimplementedAuthServer
	count  atomic.Int64
	begun  func()
	finish chan struct{}
}

func (s *slowLogins) Authenticate(context.Context, *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	s.count.Add(1)
	s.begun()
	<-s.finish
	return &pb.AuthenticateResponse{Token: "token"}, nil
}

func TestALoginThatOutlastsItsCallerIsNotMadeAgain(t *testing.T) {
	impatient, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	logins := &slowLogins{begun: giveUp, finish: make(chan struct{})}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := grpc.NewServer()
	pb.RegisterAuthServer(server, logins)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	client, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	require.NoError(t, err)
	defer client.Close()
	own := newOwnConn(client, &login{user: "mirror"}, new(address))
	own.allow(true)

	require.Equal(t, codes.Canceled, status.Code(own.renew(impatient, nil)))
	close(logins.finish)
	require.NoError(t, own.renew(t.Context(), nil))
	require.Equal(t, "token", *own.currentToken())
	require.EqualValues(t, 1, logins.count.Load())
}
