package upstream

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A slowLogins is a cluster with auth on, which answers no login until finish is called.
type slowLogins struct {
	addrs    []string
	logins   atomic.Int64
	finished context.Context
	finish   context.CancelFunc

	mu sync.Mutex
	// readers has the address of each connection that has tried to read.
	readers map[string]bool
}

func startSlowLogins(t *testing.T, size int) *slowLogins {
	t.Helper()
	s := &slowLogins{readers: map[string]bool{}}
	s.finished, s.finish = context.WithCancel(t.Context())
	etcd := rig.Cluster(t, size, rig.EtcdOptions{Flags: []string{"--bcrypt-cost=4"}})
	rig.EnableAuth(t, etcd.Client(), "secret")
	for _, m := range etcd.Members {
		member := rig.Conn(t, m.Addr)
		front := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, call grpc.ServerStream) error {
			method, _ := grpc.MethodFromServerStream(call)
			s.note(call.Context(), method)
			return relay(call, member, method)
		}))
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		go func() { _ = front.Serve(listener) }()
		t.Cleanup(front.Stop)
		s.addrs = append(s.addrs, listener.Addr().String())
	}
	return s
}

func (s *slowLogins) note(ctx context.Context, method string) {
	switch method {
	case pb.Auth_Authenticate_FullMethodName:
		s.logins.Add(1)
		<-s.finished.Done()
	case pb.KV_Range_FullMethodName:
		from, _ := peer.FromContext(ctx)
		s.mu.Lock()
		defer s.mu.Unlock()
		s.readers[from.Addr.String()] = true
	}
}

// relay passes on a call's first request and its first reply. An Empty keeps the fields that it
// does not know.
func relay(call grpc.ServerStream, to *grpc.ClientConn, method string) error {
	md, _ := metadata.FromIncomingContext(call.Context())
	onward, err := to.NewStream(metadata.NewOutgoingContext(call.Context(), md), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	var req, resp emptypb.Empty
	if err := call.RecvMsg(&req); err != nil {
		return err
	}
	// RecvMsg tells why these failed.
	_, _ = onward.SendMsg(&req), onward.CloseSend()
	if err := onward.RecvMsg(&resp); err != nil {
		return err
	}
	return call.SendMsg(&resp)
}

func (s *slowLogins) readerCount() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.readers)
}

func (s *slowLogins) connect(t *testing.T, cfg Config) *Upstream {
	t.Helper()
	var err error
	cfg.Endpoints, err = ParseEndpoints(s.addrs, false)
	require.NoError(t, err)
	up := New(zap.NewNop())
	up.Configure(cfg)
	var running contain.Group
	running.Go(func() { up.Run(t.Context()) })
	t.Cleanup(running.Wait)
	return up
}

func TestNewConnectionsWaitForTheLoginThatIsUnderWay(t *testing.T) {
	const members = 2
	etcd := startSlowLogins(t, members)
	up := etcd.connect(t, Config{Username: "root", Password: "secret"})
	rig.Eventually(t, "the proxy to try again and again", func() bool { return etcd.readerCount() >= 16 })

	etcd.finish()
	rig.Eventually(t, "the proxy to be served", func() bool { return up.Fault() == nil })
	_, err := pb.NewKVClient(up.Own()).Range(t.Context(), &pb.RangeRequest{Key: []byte("k")})
	require.NoError(t, err)
	require.EqualValues(t, members, etcd.logins.Load())
}

func TestAnIdentitysLoginOutlastsItsCaller(t *testing.T) {
	etcd := startSlowLogins(t, 1)
	up := etcd.connect(t, Config{})
	rig.Eventually(t, "the proxy to be served", func() bool { return up.Fault() == nil })
	read := func(ctx context.Context) error {
		_, err := pb.NewKVClient(up.Callers()).Range(WithIdentity(ctx, Identity{User: "root", Password: "secret"}), &pb.RangeRequest{Key: []byte("k")})
		return err
	}

	impatient, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	failed := make(chan error, 1)
	go func() { failed <- read(impatient) }()
	rig.Eventually(t, "the login to begin", func() bool { return etcd.logins.Load() > 0 })
	giveUp()
	require.Equal(t, codes.Canceled, status.Code(<-failed))

	etcd.finish()
	require.NoError(t, read(t.Context()))
	require.EqualValues(t, 1, etcd.logins.Load())
}
