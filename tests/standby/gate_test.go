package standby

import (
	"context"
	"errors"
	"io"
	"net"
	"path"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A gate relays gRPC to a member. It counts the calls, and can hold one, which
// stops a node at an exact step.
type gate struct {
	t      *testing.T
	addr   string
	member *grpc.ClientConn

	mu    sync.Mutex
	calls map[string]int
	hold  *hold
}

// A point is just before etcd gets a call, or just after it has carried one out.
type point struct {
	method string
	after  bool
}

type hold struct {
	point
	arrive            func()
	reached, released chan struct{}
}

func newGate(t *testing.T, member *rig.Etcd) *gate {
	t.Helper()
	g := &gate{t: t, addr: rig.Addr(t), member: rig.Conn(t, member.Addr), calls: map[string]int{}}
	listener, err := net.Listen("tcp", g.addr)
	require.NoError(t, err)
	server := grpc.NewServer(grpc.UnknownServiceHandler(g.relay))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return g
}

// setup keeps a node from learning the way round the gate.
func (g *gate) setup() setup { return setup{cluster: "member_sync off\nendpoints " + g.addr} }

func (g *gate) holdAt(p point) *hold {
	h := &hold{point: p, reached: make(chan struct{}), released: make(chan struct{})}
	h.arrive = sync.OnceFunc(func() { close(h.reached) })
	g.mu.Lock()
	defer g.mu.Unlock()
	g.hold = h
	return h
}

// open lets new calls pass. Those that are held stay so.
func (g *gate) open() { g.holdAt(point{}) }

func (h *hold) await(t *testing.T) {
	t.Helper()
	eventually(t, "a call of "+h.method, func() bool {
		select {
		case <-h.reached:
			return true
		default:
			return false
		}
	})
}

func (g *gate) count(method string) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.calls[method]
}

// relay carries messages as the unknown fields of an empty one.
func (g *gate) relay(_ any, caller grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(caller)
	g.mu.Lock()
	g.calls[path.Base(method)]++
	h := g.hold
	g.mu.Unlock()
	md, _ := metadata.FromIncomingContext(caller.Context())
	ctx := metadata.NewOutgoingContext(caller.Context(), md)
	if h != nil && h.method == path.Base(method) {
		return g.relayHeld(ctx, h, method, caller)
	}

	stream, err := g.member.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	go func() {
		_ = pump(stream, caller)
		_ = stream.CloseSend()
	}()
	if err := pump(caller, stream); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// relayHeld delivers a call on its release even if the caller has given up, as a
// slow network would.
func (g *gate) relayHeld(ctx context.Context, h *hold, method string, caller grpc.ServerStream) error {
	var request, reply emptypb.Empty
	if err := caller.RecvMsg(&request); err != nil {
		return err
	}
	send := func() error { return g.member.Invoke(context.WithoutCancel(ctx), method, &request, &reply) }
	if h.after {
		if err := send(); err != nil {
			return err
		}
	}
	h.arrive()
	select {
	case <-h.released:
	case <-g.t.Context().Done():
		return g.t.Context().Err()
	}
	if !h.after {
		if err := send(); err != nil {
			return err
		}
	}
	return caller.SendMsg(&reply)
}

func pump(to interface{ SendMsg(any) error }, from interface{ RecvMsg(any) error }) error {
	for {
		var message emptypb.Empty
		if err := from.RecvMsg(&message); err != nil {
			return err
		}
		if err := to.SendMsg(&message); err != nil {
			return err
		}
	}
}
