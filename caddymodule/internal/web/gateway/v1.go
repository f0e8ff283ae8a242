package gateway

import (
	"context"
	"encoding/json"
	"net/http"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// dialectV1 is that of etcd 3.4 and 3.5.
var dialectV1 = dialect{
	marshal:            marshalV1,
	writeError:         writeErrorV1,
	options:            []runtime.ServeMuxOption{runtime.WithRoutingErrorHandler(writeRoutingErrorV1), runtime.WithMetadata(oddMetadata)},
	awaitsFirstMessage: true,
}

// oddMetadata returns the Grpc-Metadata headers that are not ASCII, which version 2 of the gateway
// leaves out. With them, the call is refused as version 1's would be.
func oddMetadata(_ context.Context, r *http.Request) metadata.MD {
	odd := metadata.MD{}
	for header, values := range r.Header {
		name, isMetadata := strings.CutPrefix(header, runtime.MetadataHeaderPrefix)
		if isMetadata && !rpc.Sendable(strings.ToLower(name), values) {
			odd.Append(name, values...)
		}
	}
	return odd
}

// errorV1 is the body of a call that failed.
type errorV1 struct {
	Error   string     `json:"error,omitempty"`
	Code    codes.Code `json:"code,omitempty"`
	Message string     `json:"message,omitempty"`
}

// streamErrorV1 ends a streamed reply that failed.
type streamErrorV1 struct {
	GRPCCode   codes.Code `json:"grpc_code,omitempty"`
	HTTPCode   int        `json:"http_code,omitempty"`
	Message    string     `json:"message,omitempty"`
	HTTPStatus string     `json:"http_status,omitempty"`
}

func httpStatusV1(code codes.Code) int {
	if code == codes.Canceled {
		return http.StatusRequestTimeout
	}
	return runtime.HTTPStatusFromCode(code)
}

func writeErrorV1(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
	st := status.Convert(err)
	body, _ := json.Marshal(errorV1{Error: st.Message(), Code: st.Code(), Message: st.Message()}) // Strings and numbers cannot fail.
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(httpStatusV1(st.Code()))
	_, _ = w.Write(body)
}

func writeRoutingErrorV1(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, code int) {
	http.Error(w, http.StatusText(code), code)
}

// marshalV1 takes the three forms that the runtime gives a marshaler: a reply,
// and a stream's {"result": reply} and {"error": status}.
func marshalV1(v any) ([]byte, error) {
	failure, _ := v.(map[string]proto.Message)
	if st, failed := failure["error"].(*spb.Status); failed {
		code := codes.Code(st.Code)
		httpCode := httpStatusV1(code)
		// No newline follows an error.
		return json.Marshal(map[string]streamErrorV1{"error": {code, httpCode, st.Message, http.StatusText(httpCode)}})
	}
	text, err := marshalV2(v)
	if _, unary := v.(proto.Message); !unary || err != nil {
		return text, err
	}
	// protojson may add spaces, which a script that searches the text does not expect. This
	// takes them out, as the runtime has done for an element of a stream.
	return json.Marshal(json.RawMessage(text))
}
