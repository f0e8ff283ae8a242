// Package forward ends the pipeline. It passes a call to etcd as bytes, with the caller's metadata.
package forward

import (
	"bytes"
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An Upstream makes calls with the credential in their context.
type Upstream interface {
	// Callers reaches the member in use, and InvokeAt any.
	Callers() grpc.ClientConnInterface
	InvokeAt(ctx context.Context, member *pb.Member, method string, req, resp any, opts ...grpc.CallOption) error
}

// To returns the handler that has etcd answer.
func To(up Upstream) call.Handler {
	return func(ctx context.Context, c *call.Call) (*call.Reply, error) {
		request, err := c.Encode()
		if err != nil {
			return nil, err
		}
		ctx = upstream.OnBehalf(ctx, c.Stream.Metadata())
		c.Sent = true
		if c.Method.Shape == call.Unary {
			return invoke(ctx, up, c, request)
		}
		return open(ctx, up, c, request)
	}
}

func invoke(ctx context.Context, up Upstream, c *call.Call, request []byte) (_ *call.Reply, err error) {
	var response mem.BufferSlice
	header, trailer := grpc.Header(&c.Stream.Header), grpc.Trailer(&c.Stream.Trailer)
	if c.Member != nil {
		err = up.InvokeAt(ctx, c.Member, c.Method.Path, request, &response, asBytes, header, trailer)
	} else {
		err = up.Callers().Invoke(ctx, c.Method.Path, request, &response, asBytes, gate(c), header, trailer)
	}
	if err != nil {
		return nil, err
	}
	return call.Received(c.Method, response), nil
}

// gate returns the option that has room claimed for a reply before it is received. A method whose
// replies hold one value at most is spared the cost.
func gate(c *call.Call) grpc.CallOption {
	if !c.Method.Has(call.Large) {
		return grpc.EmptyCallOption{}
	}
	return upstream.Gate{Open: func(ctx context.Context, size int) error { return c.Room.Wait(ctx, size, c.Writes) }}
}

// open starts a stream, which lasts until the call ends, and returns its first reply.
func open(ctx context.Context, up Upstream, c *call.Call, request []byte) (*call.Reply, error) {
	ctx, cancel := context.WithCancel(ctx)
	var pumping contain.Group
	caller, duplex := c.Stream, c.Method.Shape == call.Duplex
	caller.Defer(func(*status.Status) {
		cancel()
		if duplex {
			caller.Abort(nil)
			pumping.Wait()
		}
	})
	stream, err := up.Callers().NewStream(ctx, &grpc.StreamDesc{ClientStreams: duplex, ServerStreams: true}, caller.Method(), asBytes, gate(c))
	if err != nil {
		return nil, err
	}
	if duplex {
		pumping.Go(func() { pump(caller, stream) })
	} else {
		_ = stream.SendMsg(request) // RecvMsg reports what went wrong.
	}
	caller.Header, _ = stream.Header()
	return receive(c, stream)
}

func receive(c *call.Call, stream grpc.ClientStream) (*call.Reply, error) {
	var response mem.BufferSlice
	if err := stream.RecvMsg(&response); err != nil {
		c.Stream.Trailer = stream.Trailer()
		if errors.Is(err, io.EOF) {
			return nil, nil
		}
		return nil, err
	}
	reply := call.Received(c.Method, response)
	reply.Next = func() (*call.Reply, error) { return receive(c, stream) }
	return reply, nil
}

// pump sends a caller's messages on to etcd.
func pump(caller *rpc.Stream, stream grpc.ClientStream) {
	defer contain.Handle(caller.Abort)
	for {
		msg, err := caller.Recv()
		if errors.Is(err, io.EOF) {
			_ = stream.CloseSend()
			return
		}
		if err != nil {
			caller.Abort(err)
			return
		}
		if stream.SendMsg(bytes.Clone(msg)) != nil {
			return
		}
	}
}

// A bytesCodec sends a []byte and receives a *mem.BufferSlice, which must be freed.
type bytesCodec struct{}

var asBytes = grpc.ForceCodecV2(bytesCodec{})

func (bytesCodec) Name() string { return "" }

func (bytesCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(v.([]byte))}, nil
}

func (bytesCodec) Unmarshal(data mem.BufferSlice, v any) error {
	data.Ref()
	*v.(*mem.BufferSlice) = data
	return nil
}
