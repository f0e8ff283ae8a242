package gateway

import (
	"errors"
	"io"
	"sync"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A dialect is how the gateway of some releases of etcd answers.
// etcd 3.6 moved from version 1 of grpc-gateway to version 2, and clients that
// were written for one can fail on the other's errors. Requests are read by the
// rules of version 2 in both.
type dialect struct {
	// marshal encodes a reply, or one element of a streamed reply, which comes
	// wrapped in a map.
	marshal    func(v any) ([]byte, error)
	writeError runtime.ErrorHandlerFunc
	// options are what else differs from the runtime's defaults.
	options []runtime.ServeMuxOption
	// awaitsFirstMessage is whether a stream's reply waits for the first message
	// of its request, and is an error if that is malformed.
	awaitsFirstMessage bool
}

// dialectV2 is that of etcd 3.6 and later.
var dialectV2 = dialect{marshal: marshalV2, writeError: runtime.DefaultHTTPErrorHandler}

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

// boundedJSON speaks a dialect, and limits the size of each message of a request.
type boundedJSON struct {
	runtime.Marshaler
	dialect dialect
	limit   int
}

func (j boundedJSON) Marshal(v any) ([]byte, error) { return j.dialect.marshal(v) }

// Delimiter is empty, because a dialect ends a streamed message with its own
// newline. Written apart, that could become an HTTP chunk that holds no message.
func (boundedJSON) Delimiter() []byte { return nil }

func (j boundedJSON) NewDecoder(r io.Reader) runtime.Decoder {
	body := r.(*requestBody)
	limited := &io.LimitedReader{R: body}
	decoder := j.Marshaler.NewDecoder(limited)
	var first sync.Once
	return runtime.DecoderFunc(func(v any) (err error) {
		// The generated code decodes a stream in a goroutine of its own.
		defer contain.Handle(func(panicked error) {
			err = panicked
			body.refuse(err)
			first.Do(func() { body.first <- err })
		})
		limited.N = int64(j.limit)
		body.nextMessage()
		err = decoder.Decode(v)
		if err != nil && limited.N == 0 {
			err = status.Errorf(codes.ResourceExhausted, "etcd_proxy: the request is larger than max_request_size allows (%d bytes of JSON)", j.limit)
			body.refuse(err)
		}
		first.Do(func() { body.first <- err })
		if err == nil || errors.Is(err, io.EOF) || !body.duplex {
			return err
		}
		// As on etcd, a stream ignores all from a malformed message on. It must
		// still be read: HTTP/1 notices a client leaving only after the body.
		for err = nil; err == nil; body.nextMessage() {
			_, err = io.CopyN(io.Discard, body, budget.Small)
		}
		return io.EOF
	})
}
