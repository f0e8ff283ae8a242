package h2

import (
	"bytes"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// recording is a connection that only keeps what is written to it.
type recording struct {
	net.Conn
	bytes.Buffer
}

func (r *recording) Read([]byte) (int, error)    { return 0, io.EOF }
func (r *recording) Write(p []byte) (int, error) { return r.Buffer.Write(p) }

// FuzzFrames sends anything after the preface. Whatever it is, the server must not panic, must
// send only frames that parse, and must keep nothing of the connection afterwards.
func FuzzFrames(f *testing.F) {
	for _, path := range []string{"/echo", "/wait", "/detach", "/endless"} {
		wire := new(recording)
		p := newPeer(f, wire, window(10))
		_ = p.open(false, requestFor(path, "trailer", "sum", "expect", "100-continue", "cookie", "a=1", "cookie", "b=2"))
		_ = p.WriteDataPadded(1, false, []byte("a request's body"), make([]byte, 3))
		_ = p.WriteWindowUpdate(1, 100)
		_ = p.WritePing(false, [8]byte{1})
		_ = p.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: p.encode("sum", "1"), EndStream: true})
		_ = p.WriteContinuation(1, true, nil)
		_ = p.open(false, requestFor(path, "content-length", "2"))
		_ = p.WritePriority(3, http2.PriorityParam{StreamDep: 1})
		_ = p.WriteSettings(window(0))
		_ = p.WriteRSTStream(3, http2.ErrCodeCancel)
		_ = p.WriteGoAway(0, http2.ErrCodeNo, nil)
		f.Add(wire.Bytes()[len(http2.ClientPreface):], uint8(7))
	}
	server := serve(f, setup{}, detaching(nil))
	server.requireHealthy()
	core, panics := observer.New(zap.ErrorLevel)
	contain.SetLog(zap.New(core))

	f.Fuzz(func(t *testing.T, input []byte, piece uint8) {
		ours, theirs := net.Pipe()
		require.True(t, server.server.arrive(server.config.Limits))
		startConn(server.Listener, ours)
		server.server.arrived()

		unparsed := make(chan error, 1)
		go func() {
			framer := http2.NewFramer(nil, theirs)
			framer.ReadMetaHeaders = hpack.NewDecoder(headerTableSize, nil)
			for {
				frame, err := framer.ReadFrame()
				if away, ok := frame.(*http2.GoAwayFrame); err != nil || ok && away.ErrCode != http2.ErrCodeNo {
					_ = theirs.Close()
					unparsed <- err
					return
				}
			}
		}()
		for rest := bytes.NewBuffer(input); rest.Len() > 0; {
			if _, err := theirs.Write(rest.Next(int(piece) + 1)); err != nil {
				break
			}
		}
		_ = theirs.Close()
		if err := await(t, "the reader", unparsed); err != nil && err != io.EOF && err != io.ErrUnexpectedEOF { //nolint:errorlint // They come unwrapped.
			require.ErrorIs(t, err, io.ErrClosedPipe)
		}
		require.Eventually(t, func() bool {
			stats := ReadStats()
			return stats.Connections == 0 && stats.DetachedStreams == 0 && stats.UnreadBytes == 0
		}, patience, 50*time.Microsecond)
		require.Empty(t, panics.All())
	})
}
