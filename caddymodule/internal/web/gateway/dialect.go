package gateway

import (
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// A dialect is how the gateway of some releases of etcd answers.
// etcd 3.6 moved from version 1 of grpc-gateway to version 2, and clients that
// were written for one can fail on the other's errors. Requests are read by the
// rules of version 2 in both.
type dialect struct {
	// marshal encodes a reply, or one element of a streamed reply, which comes
	// wrapped in a map.
	marshal func(v any) ([]byte, error)

	writeError        runtime.ErrorHandlerFunc
	writeRoutingError runtime.RoutingErrorHandlerFunc

	// awaitsFirstMessage is whether a stream's reply waits for the first message
	// of its request, and is an error if that is malformed.
	awaitsFirstMessage bool
	// refusesOddMetadata is whether a Grpc-Metadata header that is not ASCII fails the call, in
	// place of being left out.
	refusesOddMetadata bool
}

// dialectV2 is that of etcd 3.6 and later.
var dialectV2 = dialect{
	marshal:           marshalV2,
	writeError:        runtime.DefaultHTTPErrorHandler,
	writeRoutingError: runtime.DefaultRoutingErrorHandler,
}

var jsonV2 = &runtime.JSONPb{
	MarshalOptions:   protojson.MarshalOptions{UseProtoNames: true},
	UnmarshalOptions: protojson.UnmarshalOptions{DiscardUnknown: true},
}

func marshalV2(v any) ([]byte, error) {
	text, err := jsonV2.Marshal(v)
	if _, unary := v.(proto.Message); !unary {
		text = append(text, '\n')
	}
	return text, err
}
