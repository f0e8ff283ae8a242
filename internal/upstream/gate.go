package upstream

import (
	"context"
	"errors"
	"io"
	"reflect"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A Gate is an option for a call of Callers that sends one request. It holds back each reply over
// budget.Small until Open, which is given the reply's size, returns. An error ends the call.
//
// gRPC lets a whole message in as soon as it is asked to receive, and tells the size only
// afterwards. Until it is asked, etcd can send no more than the stream's window, and keeps
// the rest. The first bytes hold the size, and the connection's tap reads it from them.
//
// A reply whose size the tap cannot learn, as in a padded frame, is not held back.
type Gate struct {
	grpc.EmptyCallOption
	Open func(ctx context.Context, size int) error
}

func gateOf(opts []grpc.CallOption) (Gate, bool) {
	for _, opt := range opts {
		if gate, ok := opt.(Gate); ok {
			return gate, true
		}
	}
	return Gate{}, false
}

// invoke is a unary call through the gate.
func (g Gate) invoke(ctx context.Context, c *conn, client grpc.ClientConnInterface, method string, req, resp any, opts []grpc.CallOption) error {
	stream, err := g.newStream(ctx, c, client, &grpc.StreamDesc{}, method, opts)
	if err != nil {
		return err
	}
	if err := stream.SendMsg(req); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	return stream.RecvMsg(resp)
}

func (g Gate) newStream(ctx context.Context, c *conn, client grpc.ClientConnInterface, desc *grpc.StreamDesc, method string, opts []grpc.CallOption) (grpc.ClientStream, error) {
	s := &gatedStream{gate: g, conn: c, outcome: make(chan error, 1)}
	s.ctx, s.cancel = context.WithCancel(ctx)
	var err error
	s.ClientStream, err = client.NewStream(s.ctx, desc, method, append(slices.Clip(opts), grpc.OnFinish(s.finish))...)
	if err != nil {
		s.cancel()
		return nil, err
	}
	s.id = streamID(s.ClientStream)
	c.frames.queues.add(s.id, &s.sizes)
	return s, nil
}

// A gatedStream is a call with a Gate.
type gatedStream struct {
	grpc.ClientStream
	gate   Gate
	conn   *conn
	ctx    context.Context
	cancel context.CancelFunc

	id    uint32
	sizes sizeQueue
	// answered is set once the headers of the answer have come.
	answered bool
	// outcome gets the call's error, or nil, when it ends.
	outcome chan error
}

// finish is called by gRPC, on any goroutine.
func (s *gatedStream) finish(err error) {
	s.conn.frames.queues.remove(&s.sizes)
	select {
	case s.outcome <- err:
	default:
	}
	s.cancel()
}

func (s *gatedStream) RecvMsg(m any) error {
	if !s.answered {
		s.answered = true
		if header, _ := s.Header(); header == nil {
			// RecvMsg would not tell that gRPC has tried to send the call again, and could not.
			if err := <-s.outcome; err != nil {
				return err
			}
		}
		if s.id == 0 || s.id != streamID(s.ClientStream) {
			s.sizes.end() // The answer is on a stream that the tap does not follow.
		}
	}
	if size := s.sizes.next(s.ctx); size > budget.Small {
		if err := s.awaitGate(size); err != nil {
			s.cancel()
			<-s.outcome //nolint:errcheck // The call has ended for err.
			return err
		}
	}
	return s.ClientStream.RecvMsg(m)
}

// awaitGate returns nil if the connection closes meanwhile, for gRPC to report that.
func (s *gatedStream) awaitGate(size int) error {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	defer contain.OnDone(s.conn.closed, cancel)()
	if err := s.gate.Open(ctx, size); s.conn.closed.Err() == nil {
		return err
	}
	return nil
}

// streamIDIndex leads through the fields of gRPC's type for a call. It is looked up once, because
// finding fields by name is slow.
var streamIDIndex atomic.Pointer[[]int]

// streamID returns the HTTP/2 stream that carries a call, or 0. gRPC does not export that, so
// CheckStreamIDs refuses a release that keeps it elsewhere.
func streamID(stream grpc.ClientStream) uint32 {
	call := reflect.ValueOf(stream).Elem()
	// Newer releases put the call in a wrapper.
	for call.Field(0).Type() == reflect.TypeFor[grpc.ClientStream]() {
		call = call.Field(0).Elem().Elem()
	}
	if streamIDIndex.Load() == nil {
		streamIDIndex.Store(new(fieldIndex(call.Type(), "attempt", "transportStream", "id")))
	}
	id, err := call.FieldByIndexErr(*streamIDIndex.Load())
	if err != nil || id.Kind() != reflect.Uint32 {
		return 0
	}
	return uint32(id.Uint())
}

// fieldIndex returns the index of a nested field, or nil if t has none of that name.
func fieldIndex(t reflect.Type, names ...string) (index []int) {
	for _, name := range names {
		if t.Kind() == reflect.Pointer {
			t = t.Elem()
		}
		field, ok := t.FieldByName(name)
		if !ok {
			return nil
		}
		t, index = field.Type, append(index, field.Index...)
	}
	return index
}
