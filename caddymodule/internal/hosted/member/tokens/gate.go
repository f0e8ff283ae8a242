package tokens

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// invalidToken is neither a simple token nor a JWT.
const invalidToken = "invalid"

// A Gate filters the requests to one run of a member. It also keeps the member's database open for
// as long as a call may read it.
//
// A member that learns of its removal closes its database and leaves its ports open. A read
// then panics, in the call or in a goroutine of a watch, where nothing could recover it. But
// etcd first waits for the goroutines that are attached to it, and one of those drains the calls.
type Gate struct {
	signer Signer
	// server is nil until the member has started.
	server atomic.Pointer[etcdserver.EtcdServer]
	// calls is held for reading by each call.
	calls sync.RWMutex
	// open ends when the member begins to stop.
	open context.Context
	shut context.CancelFunc
}

// NewGate returns the gate for a member that makes its tokens with signer.
func NewGate(signer Signer) *Gate {
	open, shut := context.WithCancel(context.Background())
	return &Gate{signer: signer, open: open, shut: shut}
}

// Attach names the server that was started behind the gate.
func (g *Gate) Attach(server *etcdserver.EtcdServer) {
	g.server.Store(server)
	server.GoAttach(func() {
		<-server.StoppingNotify()
		// A call that is sending to a stalled client returns when the member's ports are closed.
		g.shut()
		g.calls.Lock() // It is never unlocked, which refuses new calls.
	})
	select {
	case <-server.StoppingNotify():
		// GoAttach starts nothing on a server that is stopping already.
		g.shut()
	default:
	}
}

// run gives call a context that ends when the member begins to stop.
func (g *Gate) run(ctx context.Context, call func(context.Context) error) error {
	if !g.calls.TryRLock() {
		return rpctypes.ErrGRPCStopped
	}
	defer g.calls.RUnlock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer contain.OnDone(g.open, cancel)()
	err := contain.Do(func() error { return call(ctx) })
	if err != nil && g.open.Err() != nil {
		return rpctypes.ErrGRPCStopped
	}
	return err
}

// Signs reports whether the member makes its tokens as signer does.
func (g *Gate) Signs(signer Signer) bool {
	return g.signer.method == signer.method && g.signer.digest == signer.digest
}

// ServerOptions put the gate before the member's client ports. etcd's JSON gateway
// is a gRPC client of those, so it is covered too.
func (g *Gate) ServerOptions() []grpc.ServerOption {
	return []grpc.ServerOption{grpc.ChainUnaryInterceptor(g.unary), grpc.ChainStreamInterceptor(g.stream)}
}

// FilterPeers puts the gate before a member's peer port, where etcd takes a token
// with a request to promote a learner.
func FilterPeers(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if guessable(r.Header.Get("Authorization")) {
			r = r.Clone(r.Context())
			r.Header.Set("Authorization", invalidToken)
		}
		next.ServeHTTP(w, r)
	})
}

// guessable reports whether token is a simple token with an empty prefix. No
// member ever hands one out.
func guessable(token string) bool {
	return strings.HasPrefix(strings.TrimPrefix(token, "Bearer "), ".")
}

// withoutGuess replaces a guessable token with an invalid one. etcd then answers
// as it does to any bad token, which with auth off is to ignore it.
func withoutGuess(ctx context.Context) context.Context {
	for _, field := range []string{rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger} {
		if slices.ContainsFunc(metadata.ValueFromIncomingContext(ctx, field), guessable) {
			md, _ := metadata.FromIncomingContext(ctx)
			md.Set(field, invalidToken)
			ctx = metadata.NewIncomingContext(ctx, md)
		}
	}
	return ctx
}

func (g *Gate) unary(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (resp any, err error) {
	err = g.run(ctx, func(ctx context.Context) (err error) {
		login, isLogin := req.(*pb.AuthenticateRequest)
		switch server := g.server.Load(); {
		case !isLogin || g.signer.simple():
			resp, err = handler(withoutGuess(ctx), req)
		case server == nil:
			err = status.Error(codes.Unavailable, "the member is starting")
		default:
			resp, err = logIn(ctx, server, login)
		}
		return err
	})
	return resp, err
}

func (g *Gate) stream(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	return g.run(stream.Context(), func(ctx context.Context) error {
		return handler(srv, gatedStream{stream, streamContext{withoutGuess(ctx), stream.Context()}})
	})
}

type gatedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s gatedStream) Context() context.Context { return s.ctx }

// A streamContext keeps its parent's own error, which is how etcd tells a stream
// that the leader is lost.
type streamContext struct {
	context.Context
	parent context.Context
}

func (c streamContext) Err() error {
	if err := c.Context.Err(); err != nil {
		return cmp.Or(c.parent.Err(), err)
	}
	return nil
}
