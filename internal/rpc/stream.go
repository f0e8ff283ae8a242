// Package rpc is the server side of gRPC, on an HTTP server and in process.
//
// It exists because grpc.Server.ServeHTTP flushes after every message and reads
// requests without back-pressure. Here messages are bytes, and the handler says
// when to read and when to flush.
package rpc

import (
	"context"
	"errors"
	"io"
	"slices"
	"unique"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A Handler serves one call. Its error is the call's status. No goroutine may use the stream
// after it and the functions given to Defer have returned, unless it has called Consume.
type Handler func(*Stream) error

// A Stream is one call. One goroutine may receive while another sends. Both
// are released when its context ends. There may be millions, and it just fits in 256 bytes.
type Stream struct {
	ctx        context.Context
	cancel     context.CancelCauseFunc
	method     unique.Handle[string]
	connection uint64
	md         metadata.MD
	in         frameReader
	out        sink

	consumer Consumer
	deferred []func(*status.Status)

	// Header is sent before the first message, and Trailer with the status.
	Header, Trailer metadata.MD
	// OnStall, unless nil, is called before a write waits for the Meter or, if the call is
	// detached, for its client to read. It must not block.
	OnStall func()
	// Meter may be set before the first message is received or sent.
	Meter Meter
}

// A Meter counts the bytes of a call's messages, and may slow its replies.
type Meter interface {
	Received(bytes int)
	// Grant returns how many of the bytes may be sent now. If that is none, Await follows.
	Grant(bytes int) int
	Await(context.Context)
	// Close comes when the call has ended, after all that was deferred.
	Close()
}

type sink interface {
	io.Writer
	Flush() error
}

// Context ends with the call. Its cause is the reason.
func (s *Stream) Context() context.Context { return s.ctx }

// Abort ends the call from any goroutine, and does not block. The first cause is its status.
func (s *Stream) Abort(cause error) {
	s.cancel(cause)
	if link, ok := s.out.(*detached); ok {
		// The grace starts now, so that calls which end together have theirs together.
		link.LimitWaits(writeGrace)
		link.Wake()
	}
}

// Defer has f called with the status when the call ends, as the defer statement would if
// no call outlasted its handler.
func (s *Stream) Defer(f func(*status.Status)) { s.deferred = append(s.deferred, f) }

// run serves the whole call on the caller's goroutine.
func (s *Stream) run(h Handler) (st *status.Status) {
	st = status.Convert(contain.ErrPanic)
	defer func() { s.conclude(st) }()
	err := h(s)
	if s.consumer == nil {
		return s.Status(err)
	}
	s.feed()
	// A client that has nothing more to say still listens.
	<-s.ctx.Done()
	return s.closeConsumer()
}

func (s *Stream) conclude(st *status.Status) {
	for _, f := range slices.Backward(s.deferred) {
		f(st)
	}
	s.in.claim.Release()
	if s.Meter != nil {
		s.Meter.Close()
	}
}

// Detached reports whether the call is one of ServeDetached's.
func (s *Stream) Detached() bool {
	_, ok := s.out.(*detached)
	return ok
}

// Method is the full name, such as "/etcdserverpb.KV/Range".
func (s *Stream) Method() string { return s.method.Value() }

// Connection is the same for calls that share one, and seldom otherwise.
func (s *Stream) Connection() uint64 { return s.connection }

// Metadata is what the caller sent. Only the handler may change it, before it passes the call on.
func (s *Stream) Metadata() metadata.MD { return s.md }

// LimitRequests makes Recv fail if b has no room for a large message.
func (s *Stream) LimitRequests(b *budget.Budget) { s.in.claim = b.Claim() }

// Recv returns the next message, which is valid until the following Recv, or
// io.EOF once the caller has half-closed.
func (s *Stream) Recv() ([]byte, error) {
	msg, err := s.in.next()
	if s.ctx.Err() != nil {
		return nil, context.Cause(s.ctx)
	}
	if err == nil && s.Meter != nil {
		s.Meter.Received(prefixSize + len(msg))
	}
	return msg, err
}

// RecvOnly returns the request of a method that takes exactly one.
func (s *Stream) RecvOnly() ([]byte, error) {
	msg, err := s.Recv()
	if errors.Is(err, io.EOF) {
		return nil, status.Error(codes.Internal, "cardinality violation: received no request message from non-client-streaming RPC")
	}
	return msg, err
}

// Write sends bytes that are already framed; see AppendPrefix. They may wait
// for Flush, or for the end of the call.
func (s *Stream) Write(framed []byte) (written int, err error) {
	if s.Meter == nil {
		return s.out.Write(framed)
	}
	for written < len(framed) && err == nil {
		n := s.Meter.Grant(len(framed) - written)
		if n > 0 {
			n, err = s.out.Write(framed[written : written+n])
			written += n
		} else if err = s.Flush(); err == nil {
			s.stall()
			s.Meter.Await(s.ctx)
		}
	}
	return written, err
}

func (s *Stream) stall() {
	if s.OnStall != nil {
		s.OnStall()
	}
}

// Flush sends all that has been written.
func (s *Stream) Flush() error { return s.out.Flush() }

// FlushSoon is Flush for a caller that is about to write to another call on the connection.
// Where it can, it lets the two leave together.
func (s *Stream) FlushSoon() error {
	link, ok := s.out.(*detached)
	if !ok {
		return s.Flush()
	}
	link.FlushSoon()
	return nil
}

// Send writes one message.
func (s *Stream) Send(m proto.Message) error {
	framed, err := frame(m)
	if err == nil {
		_, err = s.Write(framed)
	}
	return err
}

// SendPieces writes one encoded message. It frees the pieces as it goes, and never holds
// a second copy of more than maxBuffer bytes.
func (s *Stream) SendPieces(msg mem.BufferSlice) error {
	rest := msg.Reader()
	defer rest.Close()
	msg.Free()
	pooled := mem.DefaultBufferPool().Get(min(prefixSize+rest.Remaining(), maxBuffer))
	defer mem.DefaultBufferPool().Put(pooled)
	buf := *pooled
	for start := len(AppendPrefix(buf[:0], rest.Remaining())); ; start = 0 {
		n, _ := rest.Read(buf[start:]) // It fails only at the end.
		if _, err := s.Write(buf[:start+n]); err != nil || rest.Remaining() == 0 {
			return err
		}
	}
}

func frame(m proto.Message) ([]byte, error) {
	size := proto.Size(m)
	framed := AppendPrefix(make([]byte, 0, prefixSize+size), size)
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(framed, m)
}

// Unmarshal decodes a request. Unknown fields are dropped, so that nothing can
// ride past a check on a field that this build cannot see.
func Unmarshal(msg []byte, m proto.Message) error {
	if err := (proto.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(msg, m); err != nil {
		return status.Errorf(codes.Internal, "grpc: error unmarshalling request: %v", err)
	}
	return nil
}

// Unary serves a call of one request and one response with f.
func Unary[Req any, PReq interface {
	*Req
	proto.Message
}, Resp proto.Message](s *Stream, f func(context.Context, PReq) (Resp, error)) error {
	msg, err := s.RecvOnly()
	if err != nil {
		return err
	}
	req := PReq(new(Req))
	if err := Unmarshal(msg, req); err != nil {
		return err
	}
	resp, err := f(s.ctx, req)
	if err != nil {
		return err
	}
	return s.Send(resp)
}

// Status is the status of a call whose handler returned err. A call that was
// aborted reports why, and not what the abort broke.
func (s *Stream) Status(err error) *status.Status {
	if err == nil {
		return nil
	}
	if s.ctx.Err() != nil {
		err = context.Cause(s.ctx)
	}
	if st, ok := status.FromError(err); ok {
		return st
	}
	return status.FromContextError(err)
}
