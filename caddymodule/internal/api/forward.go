package api

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// compactWait bounds how long a compaction's reply waits for the mirror.
const compactWait = 5 * time.Second

// A filter changes the messages of a forwarded call. Either half may be nil.
type filter struct {
	request, response func([]byte) ([]byte, error)
}

// forward passes a call to etcd as bytes, with the caller's metadata.
func (h *Handler) forward(call *rpc.Stream, m method, f filter) error {
	var request []byte
	if m.shape != Duplex {
		var err error
		if request, err = call.RecvOnly(); err == nil && f.request != nil {
			request, err = f.request(request)
		}
		if err != nil {
			return err
		}
	}
	conn := h.cluster.Upstream.Callers()
	ctx := upstream.OnBehalf(call.Context(), call.Metadata())
	if m.shape != Unary {
		return h.forwardStream(ctx, conn, call, m, request, f)
	}

	var response reply
	err := conn.Invoke(ctx, call.Method(), request, &response, asBytes, grpc.Header(&call.Header), grpc.Trailer(&call.Trailer))
	if err != nil {
		return err
	}
	h.afterwards(call)
	return h.relay(call, response, f)
}

// afterwards makes the proxy agree with a change before its author hears of it.
func (h *Handler) afterwards(call *rpc.Stream) {
	name := call.Method()
	if name == pb.KV_Compact_FullMethodName {
		ctx, cancel := wake.Briefly(call.Context(), compactWait)
		defer cancel()
		_ = h.cluster.Watches.Sync(ctx) // If it fails, the next poll tells the mirror.
	} else if strings.HasPrefix(name, authService) && rules[name]&reads == 0 {
		h.cluster.Auth.Forget()
	}
}

func (h *Handler) forwardStream(ctx context.Context, conn grpc.ClientConnInterface, call *rpc.Stream, m method, request []byte, f filter) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: m.shape == Duplex, ServerStreams: true}, call.Method(), asBytes)
	if err != nil {
		return err
	}
	if m.shape == Duplex {
		var pumping contain.Group
		pumping.Go(func() { pump(call, stream) })
		defer func() { cancel(); call.Abort(err); pumping.Wait() }()
	} else {
		_ = stream.SendMsg(request) // RecvMsg reports what went wrong.
	}

	call.Header, _ = stream.Header()
	for {
		var response reply
		if err := stream.RecvMsg(&response); err != nil {
			if call.Trailer = stream.Trailer(); errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
		if err := h.relay(call, response, f); err != nil {
			return err
		}
		if err := call.Flush(); err != nil {
			return err
		}
	}
}

// pump sends a caller's messages on to etcd.
func pump(call *rpc.Stream, stream grpc.ClientStream) {
	defer contain.Handle(call.Abort)
	for {
		msg, err := call.Recv()
		if errors.Is(err, io.EOF) {
			_ = stream.CloseSend()
			return
		}
		if err != nil {
			call.Abort(err)
			return
		}
		if stream.SendMsg(bytes.Clone(msg)) != nil {
			return
		}
	}
}

// relay writes a reply to the caller, and frees it.
func (h *Handler) relay(call *rpc.Stream, r reply, f filter) error {
	defer mem.DefaultBufferPool().Put(r.framed)
	framed, msg := *r.framed, (*r.framed)[r.start:]
	header := field(msg, 1)
	if call.Method() == pb.KV_RangeStream_FullMethodName {
		header = field(header, 1)
	}
	h.cluster.Watches.Observe(readHeader(header))
	if f.response != nil {
		msg, err := f.response(msg)
		if err != nil {
			return err
		}
		framed = append(rpc.AppendPrefix(nil, len(msg)), msg...)
	}
	_, err := call.Write(framed)
	return err
}

// field returns msg's first field if it is a message with this number. etcd
// writes fields in order, and every response starts with its header.
func field(msg []byte, number protowire.Number) []byte {
	got, kind, n := protowire.ConsumeTag(msg)
	if got != number || kind != protowire.BytesType {
		return nil
	}
	value, _ := protowire.ConsumeBytes(msg[n:])
	return value
}

// readHeader decodes a ResponseHeader, as far as it is one.
func readHeader(header []byte) (cluster uint64, rev int64, term uint64) {
	var values [5]uint64
	for len(header) > 0 {
		number, kind, n := protowire.ConsumeTag(header)
		if n < 0 || kind != protowire.VarintType || int(number) >= len(values) {
			break
		}
		v, m := protowire.ConsumeVarint(header[n:])
		if m < 0 {
			break
		}
		values[number], header = v, header[n+m:]
	}
	return values[1], int64(values[3]), values[4]
}

// A reply is a message from etcd in a pooled buffer, framed for the caller.
type reply struct {
	framed *[]byte
	start  int
}

// A bytesCodec sends a []byte and receives a *reply.
type bytesCodec struct{}

var asBytes = grpc.ForceCodecV2(bytesCodec{})

func (bytesCodec) Name() string { return "" }

func (bytesCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(v.([]byte))}, nil
}

func (bytesCodec) Unmarshal(data mem.BufferSlice, v any) error {
	var scratch [8]byte
	prefix := rpc.AppendPrefix(scratch[:0], data.Len())
	framed := mem.DefaultBufferPool().Get(len(prefix) + data.Len())
	data.CopyTo((*framed)[copy(*framed, prefix):])
	*v.(*reply) = reply{framed, len(prefix)}
	return nil
}
