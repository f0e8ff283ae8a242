package api

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/etcdserverpb/gw"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	electiongw "go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb/gw"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	lockgw "go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb/gw"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// jsonSlack is what a JSON request may hold beyond the base64 of a full message.
const jsonSlack = 64 << 10

// gatewayPath returns a gateway request's path in its current spelling.
func gatewayPath(path string) (string, bool) {
	if rest, ok := strings.CutPrefix(path, "/v3beta/"); ok {
		return "/v3/" + rest, true
	}
	return path, strings.HasPrefix(path, "/v3/")
}

type requestKey struct{}

// newGateway returns etcd's own JSON gateway, in front of the handler's gRPC
// services. So every rule that holds for gRPC holds for JSON.
func (h *Handler) newGateway() (http.Handler, error) {
	mux := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, boundedJSON{
			JSONPb: &runtime.JSONPb{
				MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true},
				UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
			},
			limit: base64.StdEncoding.EncodedLen(h.opts.MaxRequestSize) + jsonSlack,
		}),
		// The default would also send cookies and the like on to etcd.
		runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) {
			return strings.CutPrefix(name, runtime.MetadataHeaderPrefix)
		}),
	)
	conn := rpc.Local{Limit: h.opts.MaxRequestSize, Handler: func(call *rpc.Stream) error {
		return h.serve(call, call.Context().Value(requestKey{}).(*http.Request))
	}}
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

func (h *Handler) serveGateway(w http.ResponseWriter, r *http.Request) {
	mux, err := h.gateway()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	if shape, _ := Classify(r); shape == Duplex {
		// HTTP/1 would otherwise discard the request at the first reply.
		_ = http.NewResponseController(w).EnableFullDuplex()
		// Some clients take each chunk for one message, which compression breaks.
		w.Header().Set("Cache-Control", "no-transform")
	}
	defer rpc.Interrupt(r.Context(), w, r)()

	inner := r.WithContext(context.WithValue(r.Context(), requestKey{}, r))
	url := *r.URL
	url.Path, _ = gatewayPath(url.Path)
	inner.URL, url.RawPath = &url, ""
	mux.ServeHTTP(w, inner)
}

// boundedJSON limits the size of each message of a request.
type boundedJSON struct {
	*runtime.JSONPb
	limit int
}

func (j boundedJSON) NewDecoder(r io.Reader) runtime.Decoder {
	body := &io.LimitedReader{R: r}
	decoder := j.JSONPb.NewDecoder(body)
	return runtime.DecoderFunc(func(v any) error {
		body.N = int64(j.limit)
		err := decoder.Decode(v)
		if err != nil && body.N == 0 {
			return fmt.Errorf("etcd_proxy: the request is larger than max_request_size allows (%d bytes of JSON)", j.limit)
		}
		return err
	})
}
