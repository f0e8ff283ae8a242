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

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// compactWait bounds how long a compaction's reply waits for the mirror.
	compactWait = 5 * time.Second
	// maxHeaderSize is how far into a reply its ResponseHeader can reach.
	maxHeaderSize = 64
)

// A forwarding is a call on its way through to etcd.
type forwarding struct {
	*operation
	filter filter
	room   replyRoom
}

// forward passes a call to etcd as bytes, with the caller's metadata.
func (h *Handler) forward(op *operation, f filter) error {
	return h.forwardWithin(op.call.Context(), op, f)
}

// forwardWithin is forward with a context of the call's that may outlast it.
func (h *Handler) forwardWithin(ctx context.Context, op *operation, f filter) error {
	call := op.call
	fw := &forwarding{operation: op, filter: f, room: h.roomFor(op)}
	defer fw.room.leave()
	ctx = upstream.OnBehalf(ctx, call.Metadata())
	if op.method.shape != Unary {
		return h.forwardStream(ctx, fw)
	}

	var response mem.BufferSlice
	err := h.cluster.Upstream.Callers().Invoke(ctx, call.Method(), op.request, &response,
		asBytes, fw.gate(), grpc.Header(&call.Header), grpc.Trailer(&call.Trailer))
	if err != nil {
		return err
	}
	h.afterwards(call)
	return h.relay(fw, response)
}

// gate returns the option that has a reply claimed before it is received, if its size can
// grow with the keyspace. Other replies hold one value at most, and are spared the cost.
func (fw *forwarding) gate() grpc.CallOption {
	switch fw.call.Method() {
	case pb.KV_Range_FullMethodName, pb.KV_RangeStream_FullMethodName, pb.KV_Txn_FullMethodName, pb.KV_DeleteRange_FullMethodName,
		pb.Lease_LeaseTimeToLive_FullMethodName, pb.Lease_LeaseLeases_FullMethodName:
		return upstream.Gate{Open: fw.awaitRoom}
	}
	return grpc.EmptyCallOption{}
}

// awaitRoom claims what a reply of this size from etcd will take.
func (fw *forwarding) awaitRoom(ctx context.Context, size int) error {
	if size <= budget.Small {
		return nil
	}
	if fw.filter != nil {
		size *= filterCopies
	}
	// The client of a write could not simply ask again.
	if fw.writes {
		return fw.room.waitUrgently(ctx, size)
	}
	return fw.room.wait(ctx, size)
}

// afterwards makes the proxy agree with a change before its author hears of it.
func (h *Handler) afterwards(call *rpc.Stream) {
	name := call.Method()
	if name == pb.KV_Compact_FullMethodName {
		ctx, cancel := wake.Briefly(call.Context(), compactWait)
		defer cancel()
		_ = h.cluster.Mirror.Sync(ctx) // If it fails, the next poll tells the mirror.
	} else if strings.HasPrefix(name, authService) && rules[name]&reads == 0 {
		h.cluster.Auth.Forget()
	}
}

func (h *Handler) forwardStream(ctx context.Context, fw *forwarding) (err error) {
	call, duplex := fw.call, fw.method.shape == Duplex
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := h.cluster.Upstream.Callers().NewStream(ctx, &grpc.StreamDesc{ClientStreams: duplex, ServerStreams: true}, call.Method(), asBytes, fw.gate())
	if err != nil {
		return err
	}
	if duplex {
		var pumping contain.Group
		pumping.Go(func() { pump(call, stream) })
		defer func() { cancel(); call.Abort(err); pumping.Wait() }()
	} else {
		_ = stream.SendMsg(fw.request) // RecvMsg reports what went wrong.
	}

	call.Header, _ = stream.Header()
	for {
		var response mem.BufferSlice
		if err := stream.RecvMsg(&response); err != nil {
			if call.Trailer = stream.Trailer(); errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
		if err := h.relay(fw, response); err != nil {
			return err
		}
		fw.room.leave()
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
func (h *Handler) relay(fw *forwarding, msg mem.BufferSlice) error {
	var start [maxHeaderSize]byte
	header := field(start[:msg.CopyTo(start[:])], 1)
	if fw.call.Method() == pb.KV_RangeStream_FullMethodName {
		header = field(header, 1)
	}
	cluster, rev, term := readHeader(header)
	h.cluster.Mirror.Observe(cluster, rev, term)
	fw.revision = max(fw.revision, rev)
	// A reply that has passed a gate has its room already.
	if err := fw.awaitRoom(fw.call.Context(), msg.Len()); err != nil {
		msg.Free()
		return err
	}
	if fw.filter != nil {
		whole := msg.Materialize()
		msg.Free()
		filtered, err := fw.filter(whole)
		if err != nil {
			return err
		}
		msg = mem.BufferSlice{mem.SliceBuffer(filtered)}
		fw.room.shrink(len(filtered))
	}
	return fw.call.SendPieces(msg)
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
