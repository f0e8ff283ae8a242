package tokens

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/auth"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// loginPatience is how long a login waits for the guard's first verdict.
const loginPatience = 5 * time.Second

var errNotCompared = errors.New("this member takes no login until it has compared its auth_token with another voter's; " +
	"it must be able to reach their client URLs, with the etcd block's tls")

// A Gate filters the requests to one run of a member.
type Gate struct {
	signer Signer
	calls  *calls
	// changed tells of a new server or verdict.
	changed wake.Signal
	// urgent asks the guard for a verdict now.
	urgent wake.Bell

	mu sync.Mutex
	// server is nil until the member has started.
	server  *etcdserver.EtcdServer
	rank    Rank
	verdict verdict
	// serving has ended, with the reason, while the verdict is a refusal.
	serving context.Context
	refuse  context.CancelCauseFunc
}

// NewGate returns the gate for a member that makes its tokens with signer.
func NewGate(signer Signer) *Gate {
	g := &Gate{signer: signer, calls: newCalls(), urgent: wake.NewBell()}
	g.serving, g.refuse = context.WithCancelCause(context.Background())
	return g
}

// Attach names the server that was started behind the gate.
func (g *Gate) Attach(server *etcdserver.EtcdServer) {
	g.mu.Lock()
	g.server = server
	g.mu.Unlock()
	server.GoAttach(func() {
		<-server.StoppingNotify()
		g.calls.drain()
	})
	select {
	case <-server.StoppingNotify():
		// GoAttach starts nothing on a server that is stopping already.
		g.calls.shut()
	default:
	}
}

// Signs reports whether the member makes its tokens as signer does.
func (g *Gate) Signs(signer Signer) bool { return g.signer.equal(signer) }

// HasPeersToFollow reports whether the guard compares the member with other voters, and so
// would notice if they changed their tokens.
func (g *Gate) HasPeersToFollow() bool {
	server := g.attached()
	return server.AuthStore().IsAuthEnabled() && len(server.Cluster().Members()) > 1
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
	err = g.calls.run(ctx, func(ctx context.Context) error {
		err := g.admit(ctx, req)
		if err == nil {
			resp, err = handler(withoutGuess(ctx), req)
		}
		return err
	})
	return resp, err
}

func (g *Gate) admit(ctx context.Context, req any) error {
	_, login := req.(*pb.AuthenticateRequest)
	switch {
	case isProbe(req):
		// A refused member answers these, so that all members judge by the same facts.
		return g.introduce(ctx)
	case login && !g.signer.simple():
		return g.awaitAgreement(ctx)
	}
	return unavailable(g.current().refusal)
}

// stream also ends the streams that are open when the member is refused.
func (g *Gate) stream(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	g.mu.Lock()
	serving := g.serving
	g.mu.Unlock()
	if serving.Err() != nil {
		return unavailable(context.Cause(serving))
	}
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	defer contain.OnDone(serving, cancel)()
	err := g.calls.run(ctx, func(ctx context.Context) error {
		return handler(srv, gatedStream{stream, streamContext{withoutGuess(ctx), stream.Context()}})
	})
	if serving.Err() != nil {
		return unavailable(context.Cause(serving))
	}
	return err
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

// unavailable gives a reason the code at which clients try another member.
func unavailable(reason error) error {
	if reason == nil {
		return nil
	}
	return status.Error(codes.Unavailable, reason.Error())
}

// awaitAgreement returns nil once a JWT login can do no harm.
func (g *Gate) awaitAgreement(ctx context.Context) error {
	if v := g.current(); v.reached() {
		return unavailable(v.refusal)
	}
	ctx, cancel := context.WithTimeout(ctx, loginPatience)
	defer cancel()
	// With auth off no verdict is to be had. The login is then answered here, as
	// auth might be on by the time that it reached etcd.
	if server := g.attached(); server != nil && authIsOff(ctx, server) {
		return rpctypes.ErrGRPCAuthNotEnabled
	}
	g.urgent.Ring()
	var v verdict
	if err := g.changed.Until(ctx, func() bool { v = g.current(); return v.reached() }); err != nil {
		return unavailable(errNotCompared)
	}
	return unavailable(v.refusal)
}

// authIsOff makes a linearizable read first, since the member may be behind.
func authIsOff(ctx context.Context, server *etcdserver.EtcdServer) bool {
	_, err := server.Range(metadata.NewIncomingContext(ctx, nil), &pb.RangeRequest{Key: []byte(probeKey), CountOnly: true})
	return (err == nil || errors.Is(err, auth.ErrUserEmpty)) && !server.AuthStore().IsAuthEnabled()
}

// introduce adds to the answer to a probe what only a hosted member can say.
func (g *Gate) introduce(ctx context.Context) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.server == nil || g.rank == 0 {
		return status.Error(codes.Unavailable, "the member is starting")
	}
	return grpc.SetTrailer(ctx, metadata.Pairs(
		trailerID, g.server.MemberID().String(),
		trailerRank, strconv.Itoa(int(g.rank)),
		trailerRefused, strconv.FormatBool(g.verdict.refusal != nil),
	))
}

func (g *Gate) attached() *etcdserver.EtcdServer {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.server
}

func (g *Gate) current() verdict {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.verdict
}

// set puts a verdict into effect.
func (g *Gate) set(rank Rank, v verdict) {
	defer g.changed.Broadcast()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.rank, g.verdict = rank, v
	switch {
	case v.refusal != nil:
		g.refuse(v.refusal)
	case g.serving.Err() != nil:
		g.serving, g.refuse = context.WithCancelCause(context.Background())
	}
}
