package gateway

import (
	"errors"
	"io"
	"sync"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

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
