package gateway

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/golang/protobuf/jsonpb" //nolint:staticcheck // It is deprecated for the very quirks that old clients rely on.
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// dialectV1 is that of etcd 3.4 and 3.5. It uses their JSON library, jsonpb,
// which accepts more than its successor: line breaks in base64, a field given
// twice, null for a message.
var dialectV1 = dialect{
	marshal:            marshalV1,
	newDecoder:         newDecoderV1,
	writeError:         writeErrorV1,
	writeRoutingError:  writeRoutingErrorV1,
	awaitsFirstMessage: true,
	refusesOddMetadata: true,
}

// oddMetadata returns the values that version 2 of the gateway leaves out. With them, the call is
// refused as version 1's would be.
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
	switch v := v.(type) {
	case proto.Message:
		return encloseV1("", v, "")
	case map[string]any:
		if reply, ok := v["result"].(proto.Message); ok {
			return encloseV1(`{"result":`, reply, "}\n")
		}
	case map[string]proto.Message:
		if st, ok := v["error"].(*spb.Status); ok {
			code := codes.Code(st.Code)
			httpCode := httpStatusV1(code)
			// No newline follows an error.
			return json.Marshal(map[string]streamErrorV1{"error": {code, httpCode, st.Message, http.StatusText(httpCode)}})
		}
	}
	return nil, fmt.Errorf("etcd_proxy: cannot encode a %T as JSON", v)
}

func encloseV1(before string, msg proto.Message, after string) ([]byte, error) {
	text := bytes.NewBufferString(before)
	err := (&jsonpb.Marshaler{OrigName: true}).Marshal(text, protoadapt.MessageV1Of(msg))
	text.WriteString(after)
	return text.Bytes(), err
}

// maxNestingV1 bounds the cost of jsonpb, which keeps a copy of the text for each
// level that it descends. It leaves room for five levels of transactions. What is
// deeper goes to the stricter decoder, whose cost does not grow with the depth.
const maxNestingV1 = 16

func newDecoderV1(r io.Reader) runtime.Decoder {
	values := json.NewDecoder(r)
	return runtime.DecoderFunc(func(v any) error {
		msg, ok := v.(proto.Message)
		if !ok {
			return fmt.Errorf("etcd_proxy: cannot decode JSON into a %T", v)
		}
		var text json.RawMessage
		if err := values.Decode(&text); err != nil {
			return err
		}
		if nesting(text) > maxNestingV1 {
			return jsonV2.UnmarshalOptions.Unmarshal(text, msg)
		}
		return (&jsonpb.Unmarshaler{AllowUnknownFields: true}).Unmarshal(bytes.NewReader(text), protoadapt.MessageV1Of(msg))
	})
}

// nesting returns how deep the objects and arrays of valid JSON go.
func nesting(text []byte) (deepest int) {
	depth, inString, escaped := 0, false, false
	for _, c := range text {
		switch {
		case escaped:
			escaped = false
		case c == '"':
			inString = !inString
		case inString:
			escaped = c == '\\'
		case c == '{' || c == '[':
			depth++
			deepest = max(deepest, depth)
		case c == '}' || c == ']':
			depth--
		}
	}
	return deepest
}
