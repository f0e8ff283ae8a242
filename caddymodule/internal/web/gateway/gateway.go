// Package gateway is etcd's own JSON gateway and its WebSocket, in front of the proxy's calls. So
// every rule that holds for gRPC holds for JSON.
package gateway

import (
	"context"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/coreos/go-semver/semver"
	"github.com/gorilla/websocket"
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/etcdserverpb/gw"
	"go.etcd.io/etcd/api/v3/version"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	electiongw "go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb/gw"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	lockgw "go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb/gw"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// jsonSlack is what a JSON request may hold beyond the base64 of a full message.
const jsonSlack = 64 << 10

// currentPath returns a gateway request's path in its current spelling.
func currentPath(path string) (string, bool) {
	if rest, ok := strings.CutPrefix(path, "/v3beta/"); ok {
		return "/v3/" + rest, true
	}
	return path, strings.HasPrefix(path, "/v3/")
}

// streamsBothWays reports whether the call at a gateway path takes many requests.
func streamsBothWays(path string) bool { return path == "/v3/watch" || path == "/v3/lease/keepalive" }

// An exchange is one JSON request and its reply. The generated code's callbacks find it in their context.
type exchange struct {
	request *http.Request
	body    *requestBody
	// claim covers each message of a reply that is streamed, while its client reads it. The reply of a
	// unary call is covered by the call itself.
	claim    budget.Claim
	streamed bool
}

type exchangeKey struct{}

func exchangeOf(ctx context.Context) *exchange { return ctx.Value(exchangeKey{}).(*exchange) }

// Options are one handler's settings.
type Options struct {
	// Serve answers a call that came in r.
	Serve          func(call *rpc.Stream, r *http.Request) error
	MaxRequestSize int
	InFlight       *budget.Budget
	// ReleaseBefore reports whether etcd is older than a release.
	ReleaseBefore func(semver.Version) bool
}

// A Gateway serves the requests that Takes claims, in the dialect of the etcd behind it.
type Gateway struct {
	opts Options
	// v1 and v2 are built on first use, as most handlers never get JSON.
	v1, v2 func() (*runtime.ServeMux, error)
}

// New returns a gateway.
func New(opts Options) *Gateway {
	g := &Gateway{opts: opts}
	g.v1 = sync.OnceValues(func() (*runtime.ServeMux, error) { return g.newMux(dialectV1) })
	g.v2 = sync.OnceValues(func() (*runtime.ServeMux, error) { return g.newMux(dialectV2) })
	return g
}

// Takes reports whether r is for the gateway, and whether it holds a stream of requests.
func Takes(r *http.Request) (duplex, ok bool) {
	path, ok := currentPath(r.URL.Path)
	return streamsBothWays(path), ok
}

func (g *Gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	// etcd can answer no other call on a WebSocket. It waits for the end of the request, which never comes.
	if duplex, _ := Takes(r); duplex && websocket.IsWebSocketUpgrade(r) {
		g.serveWebSocket(w, r)
	} else {
		g.serveJSON(w, r)
	}
}

func (g *Gateway) mux() (*runtime.ServeMux, error) {
	if g.opts.ReleaseBefore(version.V3_6) {
		return g.v1()
	}
	return g.v2()
}

func (g *Gateway) newMux(d dialect) (*runtime.ServeMux, error) {
	mux := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, boundedJSON{
			Marshaler: jsonV2,
			dialect:   d,
			limit:     base64.StdEncoding.EncodedLen(g.opts.MaxRequestSize) + jsonSlack,
		}),
		// The default would also send cookies and the like on to etcd.
		runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) {
			return strings.CutPrefix(name, runtime.MetadataHeaderPrefix)
		}),
		runtime.WithErrorHandler(keepingRefusal(d.writeError)),
		runtime.WithForwardResponseOption(beforeMessage),
	)
	for _, option := range d.options {
		option(mux)
	}
	conn := localConn{rpc.Local{Limit: g.opts.MaxRequestSize, Handler: g.serveLocal}, d.awaitsFirstMessage}
	ctx := context.Background()
	return mux, errors.Join(
		gw.RegisterKVHandlerClient(ctx, mux, pb.NewKVClient(conn)),
		gw.RegisterWatchHandlerClient(ctx, mux, pb.NewWatchClient(conn)),
		gw.RegisterLeaseHandlerClient(ctx, mux, pb.NewLeaseClient(conn)),
		gw.RegisterClusterHandlerClient(ctx, mux, pb.NewClusterClient(conn)),
		gw.RegisterMaintenanceHandlerClient(ctx, mux, pb.NewMaintenanceClient(conn)),
		gw.RegisterAuthHandlerClient(ctx, mux, pb.NewAuthClient(conn)),
		lockgw.RegisterLockHandlerClient(ctx, mux, v3lockpb.NewLockClient(conn)),
		electiongw.RegisterElectionHandlerClient(ctx, mux, v3electionpb.NewElectionClient(conn)),
	)
}

func (g *Gateway) serveLocal(call *rpc.Stream) error {
	return g.opts.Serve(call, exchangeOf(call.Context()).request)
}

func (g *Gateway) serveJSON(w http.ResponseWriter, r *http.Request) {
	mux, err := g.mux()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	path, _ := currentPath(r.URL.Path)
	duplex := streamsBothWays(path)
	if duplex {
		// HTTP/1 would otherwise discard the request at the first reply.
		_ = http.NewResponseController(w).EnableFullDuplex()
	}
	defer rpc.Interrupt(r.Context(), w, r)()

	ctx, refuse := context.WithCancelCause(r.Context())
	defer refuse(nil)
	body := newRequestBody(r.Body, duplex, refuse, g.opts.InFlight.Claim())
	defer body.detach(w, r)
	x := &exchange{request: r, body: body, claim: g.opts.InFlight.Claim()}
	defer x.claim.Release()

	inner := r.WithContext(context.WithValue(ctx, exchangeKey{}, x))
	url := *r.URL
	url.Path, url.RawPath = path, ""
	inner.URL, inner.Body = &url, body
	mux.ServeHTTP(w, inner)
}

// keepingRefusal keeps the status of an oversized request, which the generated
// code would report as malformed.
func keepingRefusal(write runtime.ErrorHandlerFunc) runtime.ErrorHandlerFunc {
	return func(ctx context.Context, mux *runtime.ServeMux, m runtime.Marshaler, w http.ResponseWriter, r *http.Request, err error) {
		if cause := context.Cause(r.Context()); status.Code(cause) == codes.ResourceExhausted {
			err = cause
		}
		write(ctx, mux, m, w, r, err)
	}
}

// beforeMessage is called with each message of a reply, and first with none if that is a stream.
func beforeMessage(ctx context.Context, w http.ResponseWriter, msg proto.Message) error {
	x := exchangeOf(ctx)
	if msg == nil {
		x.streamed = true
		// Some clients take each chunk for one message, which compression would break.
		w.Header().Set("Cache-Control", "no-transform")
	}
	if !x.streamed || x.body.duplex {
		return nil
	}
	return x.claim.Resize(proto.Size(msg))
}

// A localConn leaves it to RecvMsg to say why a call has ended. The generated
// code would report a refusal that came before its request was read as "EOF".
type localConn struct {
	rpc.Local
	awaitsFirstMessage bool
}

func (c localConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := c.Local.NewStream(ctx, desc, method, opts...)
	return localStream{stream, c.awaitsFirstMessage && desc.ClientStreams}, err
}

type localStream struct {
	grpc.ClientStream
	awaitsFirstMessage bool
}

// Header is the last thing that the generated code calls before it starts the
// reply. An error from it is written as that of a unary call.
func (s localStream) Header() (metadata.MD, error) {
	if s.awaitsFirstMessage {
		ctx := s.Context()
		select {
		case err := <-exchangeOf(ctx).body.first:
			if err != nil && !errors.Is(err, io.EOF) {
				return nil, err
			}
		case <-ctx.Done():
		}
	}
	return s.ClientStream.Header()
}

func (s localStream) SendMsg(m any) error {
	if err := s.ClientStream.SendMsg(m); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}
