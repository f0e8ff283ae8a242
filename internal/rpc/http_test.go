package rpc

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

const testLimit = 1 << 10

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreTopFunction(contain.Spare)) }

func dial(t *testing.T, h Handler) *grpc.ClientConn {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { Serve(w, r, testLimit, h) }))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	conn, err := grpc.NewClient(server.Listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, conn.Close()) })
	return conn
}

func bothWays(t *testing.T, h Handler, test func(*testing.T, grpc.ClientConnInterface)) {
	t.Run("http", func(t *testing.T) { test(t, dial(t, h)) })
	t.Run("local", func(t *testing.T) { test(t, Local{Handler: h, Limit: testLimit}) })
}

func echo(s *Stream) error {
	s.Header, s.Trailer = metadata.MD{"seen-bin": s.Metadata()["sent-bin"]}, metadata.Pairs("last", "word")
	return Unary(s, func(ctx context.Context, req *wrapperspb.StringValue) (*wrapperspb.StringValue, error) {
		if _, ok := ctx.Deadline(); !ok {
			return nil, errors.New("the deadline was lost")
		}
		return req, nil
	})
}

func TestMetadataDeadlinesAndCompressionReachTheHandler(t *testing.T) {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(t.Context(), "sent-bin", "\x00\xff"), time.Minute)
	defer cancel()
	var header, trailer metadata.MD
	var got wrapperspb.StringValue
	require.NoError(t, dial(t, echo).Invoke(ctx, "/s/m", wrapperspb.String("hello"), &got,
		grpc.UseCompressor("gzip"), grpc.Header(&header), grpc.Trailer(&trailer)))
	require.Equal(t, "hello", got.Value)
	require.Equal(t, []string{"\x00\xff"}, header["seen-bin"])
	require.Equal(t, []string{"word"}, trailer["last"])
}

func TestAStatusArrivesAsItWasReturned(t *testing.T) {
	want, err := status.New(codes.OutOfRange, "100% über\r\nx: y").WithDetails(wrapperspb.Int64(7))
	require.NoError(t, err)
	bothWays(t, func(*Stream) error { return want.Err() }, func(t *testing.T, conn grpc.ClientConnInterface) {
		err := conn.Invoke(t.Context(), "/s/m", wrapperspb.String(""), new(wrapperspb.StringValue))
		require.ErrorIs(t, err, want.Err())
	})
}

func TestAbortReleasesAReadAndBecomesTheStatus(t *testing.T) {
	cause := status.Error(codes.Unavailable, "going away")
	bothWays(t, func(s *Stream) error {
		if err := errors.Join(s.Send(wrapperspb.String("first")), s.Flush()); err != nil {
			return err
		}
		go s.Abort(cause)
		_, err := s.Recv()
		return err
	}, func(t *testing.T, conn grpc.ClientConnInterface) {
		stream, err := conn.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/s/m")
		require.NoError(t, err)
		var got wrapperspb.StringValue
		require.NoError(t, stream.RecvMsg(&got))
		require.Equal(t, "first", got.Value)
		require.ErrorIs(t, stream.RecvMsg(&got), cause)
	})
}

func post(body []byte, header http.Header) *http.Response {
	r := httptest.NewRequest(http.MethodPost, "/s/m", bytes.NewReader(body))
	r.ProtoMajor, r.Header = 2, header
	w := httptest.NewRecorder()
	Serve(w, r, testLimit, func(s *Stream) error {
		_, err := s.RecvOnly()
		return err
	})
	return w.Result()
}

func TestMalformedCallsGetAStatus(t *testing.T) {
	for name, c := range map[string]struct {
		body   []byte
		header http.Header
		want   codes.Code
	}{
		"no message":          {want: codes.Internal},
		"half a prefix":       {body: []byte{0, 0}, want: codes.Internal},
		"half a message":      {body: framed([]byte("abc"))[:6], want: codes.Internal},
		"unknown flag":        {body: []byte{9, 0, 0, 0, 0}, want: codes.Internal},
		"oversized":           {body: AppendPrefix(nil, testLimit+1), want: codes.ResourceExhausted},
		"oversized unzipped":  {zipped(t, make([]byte, testLimit+1)), http.Header{"Grpc-Encoding": {"gzip"}}, codes.ResourceExhausted},
		"zipped, not said so": {body: zipped(t, nil), want: codes.Internal},
		"unknown encoding":    {framed(nil), http.Header{"Grpc-Encoding": {"lzma"}}, codes.Unimplemented},
		"bad timeout":         {framed(nil), http.Header{"Grpc-Timeout": {"-1S"}}, codes.Internal},
		"bad binary metadata": {framed(nil), http.Header{"X-Bin": {"*"}}, codes.Internal},
	} {
		resp := post(c.body, c.header)
		require.NoError(t, resp.Body.Close())
		require.Equal(t, strconv.Itoa(int(c.want)), resp.Header.Get("Grpc-Status"), name)
		require.NotEmpty(t, resp.Header.Get("Grpc-Message"), name)
	}
}

func TestHTTP1IsToldWhatToChange(t *testing.T) {
	w := httptest.NewRecorder()
	Serve(w, httptest.NewRequest(http.MethodPost, "/s/m", nil), testLimit, func(*Stream) error { return io.EOF })
	require.Equal(t, http.StatusHTTPVersionNotSupported, w.Code)
	require.Contains(t, w.Body.String(), "needs HTTP/2")
}

func FuzzTimeout(f *testing.F) {
	for _, seed := range []string{"1S", "99999999H", "0n", "S", "1x"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if d, err := parseTimeout(text); err == nil {
			require.Positive(t, d)
		}
	})
}
