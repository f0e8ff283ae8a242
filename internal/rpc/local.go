package rpc

import (
	"context"
	"errors"
	"io"
	"math"
	"strings"
	"unique"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// Local is a client connection whose calls go straight to a Handler. A call
// runs until its status is received or its context ends.
type Local struct {
	Handler Handler
	// Limit is the size of the largest request.
	Limit int
}

// Invoke makes a unary call.
func (l Local) Invoke(ctx context.Context, method string, req, resp any, _ ...grpc.CallOption) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := l.NewStream(ctx, nil, method)
	if err != nil {
		return err
	}
	call := stream.(*localCall)
	if err := call.SendMsg(req); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	_ = call.CloseSend()
	if err := call.RecvMsg(resp); err != nil {
		return err
	}
	<-call.done
	return call.status.Err()
}

// NewStream starts a streaming call.
func (l Local) NewStream(ctx context.Context, _ *grpc.StreamDesc, method string, _ ...grpc.CallOption) (grpc.ClientStream, error) {
	// This refuses the values that gRPC's client refuses, in its words. That is how etcd's gateway
	// answers an Authorization that is not ASCII.
	md, _ := metadata.FromOutgoingContext(ctx)
	for name, values := range md {
		if !Sendable(name, values) {
			return nil, status.Errorf(codes.Internal, "header key %q contains value with non-printable ASCII characters", name)
		}
	}
	requestsOut, requestsIn := io.Pipe()
	responsesOut, responsesIn := io.Pipe()
	call := &localCall{
		ctx:       ctx,
		requests:  requestsIn,
		responses: frameReader{src: responsesOut, limit: math.MaxInt32},
		done:      make(chan struct{}),
	}
	s := &Stream{method: unique.Make(method), md: md, in: frameReader{src: requestsOut, limit: l.Limit}, out: pipeSink{responsesIn}}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	contain.OnDone(s.ctx, func() { _ = requestsOut.Close() })
	stop := contain.OnDone(ctx, func() { contain.After(writeGrace, func() { _ = responsesIn.Close() }) })
	contain.Go(func() {
		defer stop()
		call.status = status.Convert(contain.Do(func() error { return s.run(l.Handler).Err() }))
		s.cancel(nil)
		close(call.done)
		_ = responsesIn.Close()
	})
	return call, nil
}

// Sendable reports whether gRPC's client would send these values under a name in lower case.
func Sendable(name string, values []string) bool {
	unprintable := func(r rune) bool { return r < ' ' || r > '~' }
	return strings.HasSuffix(name, "-bin") || !strings.ContainsFunc(strings.Join(values, ""), unprintable)
}

type pipeSink struct{ io.Writer }

func (pipeSink) Flush() error { return nil }

type localCall struct {
	ctx       context.Context
	requests  *io.PipeWriter
	responses frameReader
	// status is set before done is closed.
	status *status.Status
	done   chan struct{}
}

func (c *localCall) Context() context.Context     { return c.ctx }
func (c *localCall) Header() (metadata.MD, error) { return nil, nil }
func (c *localCall) Trailer() metadata.MD         { return nil }
func (c *localCall) CloseSend() error             { return c.requests.Close() }

func (c *localCall) SendMsg(m any) error {
	framed, err := frame(m.(proto.Message))
	if err != nil {
		return err
	}
	if _, err := c.requests.Write(framed); err != nil {
		return io.EOF // As in gRPC, the reason comes from RecvMsg.
	}
	return nil
}

func (c *localCall) RecvMsg(m any) error {
	msg, err := c.responses.next()
	if err == nil {
		return proto.Unmarshal(msg, m.(proto.Message))
	}
	<-c.done
	if failed := c.status.Err(); failed != nil {
		return failed
	}
	return err
}

var _ grpc.ClientConnInterface = Local{}
