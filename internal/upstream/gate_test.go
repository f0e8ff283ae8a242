package upstream

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

const largeReply = 4 << 20

type countingListener struct {
	net.Listener
	written *atomic.Int64
}

func (l countingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return countingConn{c, l.written}, err
}

type countingConn struct {
	net.Conn
	written *atomic.Int64
}

func (c countingConn) Write(p []byte) (int, error) {
	c.written.Add(int64(len(p)))
	return c.Conn.Write(p)
}

// zeros returns a connection to a server that answers a number with that many bytes: three
// times for "/test/Thrice", and otherwise once. It also returns the count of bytes sent.
func zeros(t testing.TB) (*conn, *atomic.Int64) {
	t.Helper()
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		var size wrapperspb.Int64Value
		if err := stream.RecvMsg(&size); err != nil || size.Value < 0 {
			return status.Error(codes.InvalidArgument, "no such size")
		}
		reply := wrapperspb.Bytes(make([]byte, size.Value))
		if method, _ := grpc.Method(stream.Context()); method == "/test/Thrice" {
			_, _ = stream.SendMsg(reply), stream.SendMsg(reply)
		}
		return stream.SendMsg(reply)
	}))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	written := new(atomic.Int64)
	go func() { _ = server.Serve(countingListener{listener, written}) }()
	t.Cleanup(server.Stop)
	return connTo(t, listener), written
}

func connTo(t testing.TB, listener net.Listener) *conn {
	t.Helper()
	at := &address{expectation: expectation{endpoint: Endpoint{Network: "tcp", Address: listener.Addr().String()}}}
	c, err := New(zap.NewNop()).choice.open(t.Context(), at, Identity{}, new(login), narrowWindow)
	require.NoError(t, err)
	t.Cleanup(func() {
		require.Empty(t, c.frames.queues.byStream)
		_ = c.client.Close()
	})
	return c
}

func ask(t testing.TB, c *conn, size int64, open func(context.Context, int) error) (*wrapperspb.BytesValue, error) {
	reply := new(wrapperspb.BytesValue)
	return reply, Gate{Open: open}.invoke(t.Context(), c, c.client, "/test/Once", wrapperspb.Int64(size), reply, nil)
}

func TestAGateLeavesALargeReplyWithTheServerWhileSmallOnesPass(t *testing.T) {
	c, written := zeros(t)
	var told int
	reply, err := ask(t, c, largeReply, func(_ context.Context, size int) error {
		told = size
		for range 50 {
			_, err := ask(t, c, 10, func(context.Context, int) error { return errors.New("a small reply was held") })
			require.NoError(t, err)
		}
		require.Less(t, written.Load(), int64(2*narrowWindow))
		return nil
	})
	require.NoError(t, err)
	require.Len(t, reply.Value, largeReply)
	require.Equal(t, proto.Size(reply), told, "streamID must fit this release of gRPC")
}

func TestAGatedCallEndsWithTheErrorOfItsGateOrServer(t *testing.T) {
	c, _ := zeros(t)
	refusal := errors.New("no room")
	refuse := func(context.Context, int) error { return refusal }
	_, err := ask(t, c, largeReply, refuse)
	require.ErrorIs(t, err, refusal)
	_, err = ask(t, c, -1, refuse)
	require.Equal(t, codes.InvalidArgument, status.Code(err))
	_, err = ask(t, c, largeReply, func(ctx context.Context, _ int) error {
		c.giveUp(errSilent)
		<-ctx.Done()
		return ctx.Err()
	})
	require.Equal(t, codes.Unavailable, status.Code(err))
}

func TestAGatedCallThatAClosingServerNeverTookIsKnownToBeUnsent(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	go func() {
		peer, err := listener.Accept()
		if err != nil {
			return
		}
		defer peer.Close()
		_, _ = io.CopyN(io.Discard, peer, int64(len(http2.ClientPreface)))
		framer := http2.NewFramer(peer, peer)
		_ = framer.WriteSettings()
		for frame, err := framer.ReadFrame(); err == nil; frame, err = framer.ReadFrame() {
			if frame.Header().Type == http2.FrameData {
				_ = framer.WriteGoAway(0, http2.ErrCodeNo, nil)
			}
		}
	}()
	_, err = ask(t, connTo(t, listener), 10, nil)
	require.True(t, unsent(err), err)
}

func TestAGateHoldsEachMessageOfAStream(t *testing.T) {
	c, _ := zeros(t)
	opened := 0
	gate := Gate{Open: func(context.Context, int) error { opened++; return nil }}
	stream, err := gate.newStream(t.Context(), c, c.client, &grpc.StreamDesc{ServerStreams: true}, "/test/Thrice", nil)
	require.NoError(t, err)
	require.NoError(t, stream.SendMsg(wrapperspb.Int64(largeReply)))
	for received := 1; received <= 3; received++ {
		require.NoError(t, stream.RecvMsg(new(wrapperspb.BytesValue)))
		require.Equal(t, received, opened)
	}
	require.ErrorIs(t, stream.RecvMsg(new(wrapperspb.BytesValue)), io.EOF)
}

func TestATapFindsTheSizesOfMessagesHoweverTheBytesAreCut(t *testing.T) {
	sizes := []int{7, 0, 30}
	var data []byte
	for _, size := range sizes {
		data = append(rpc.AppendPrefix(data, size), bytes.Repeat([]byte{1}, size)...)
	}
	sent := framed(t, func(f *http2.Framer) (err error) {
		for piece := range slices.Chunk(data, 3) {
			err = errors.Join(err, f.WriteData(1, false, piece), f.WriteData(3, false, data))
		}
		return errors.Join(err, f.WriteRSTStream(1, http2.ErrCodeNo), f.WriteDataPadded(5, false, data, make([]byte, 4)))
	})
	for size := range 40 {
		var tap frameTap
		var plain, padded sizeQueue
		tap.queues.add(1, &plain)
		tap.queues.add(5, &padded)
		for piece := range slices.Chunk(sent, size+1) {
			tap.see(piece)
		}
		require.Equal(t, sizes, plain.sizes)
		require.Empty(t, padded.sizes)
		require.True(t, plain.ended && padded.ended)
	}
}

// BenchmarkSmallCall shows what a gate adds to a reply that it does not hold.
func BenchmarkSmallCall(b *testing.B) {
	c, _ := zeros(b)
	b.Run("plain", func(b *testing.B) {
		for b.Loop() {
			require.NoError(b, c.client.Invoke(b.Context(), "/test/Once", wrapperspb.Int64(256), new(wrapperspb.BytesValue)))
		}
	})
	b.Run("gated", func(b *testing.B) {
		for b.Loop() {
			_, err := ask(b, c, 256, nil)
			require.NoError(b, err)
		}
	})
}
