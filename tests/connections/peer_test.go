package connections

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/protobuf/proto"
)

// A peer is an HTTP/2 client that sends the frames that its test chooses.
type peer struct {
	*http2.Framer
	t      *testing.T
	conn   net.Conn
	lastID uint32
}

// connect opens a TCP connection, on which no wait outlasts the test's patience.
func connect(t *testing.T, addr string) net.Conn {
	t.Helper()
	conn, err := net.DialTimeout("tcp", addr, patience)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(2*patience)))
	return conn
}

func newPeer(t *testing.T, addr string, settings ...http2.Setting) *peer {
	t.Helper()
	conn := connect(t, addr)
	p := &peer{Framer: http2.NewFramer(conn, conn), t: t, conn: conn}
	p.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_, err := io.WriteString(conn, http2.ClientPreface)
	require.NoError(t, err)
	require.NoError(t, p.WriteSettings(settings...))
	return p
}

func window(size uint32) http2.Setting {
	return http2.Setting{ID: http2.SettingInitialWindowSize, Val: size}
}

// open starts a request as gRPC does, and returns its stream's ID.
func (p *peer) open(path string) uint32 {
	p.t.Helper()
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for _, field := range [][2]string{{":method", "POST"}, {":scheme", "http"}, {":authority", "127.0.0.1"}, {":path", path}, {"content-type", "application/grpc"}} {
		require.NoError(p.t, encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1], Sensitive: true}))
	}
	p.lastID = (p.lastID + 1) | 1
	require.NoError(p.t, p.WriteHeaders(http2.HeadersFrameParam{StreamID: p.lastID, BlockFragment: block.Bytes(), EndHeaders: true}))
	return p.lastID
}

// send writes one gRPC message.
func (p *peer) send(id uint32, message proto.Message) {
	p.t.Helper()
	body, err := proto.Marshal(message)
	require.NoError(p.t, err)
	require.NoError(p.t, p.WriteData(id, false, append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body))), body...)))
}

// next skips frames until one of type F.
func next[F http2.Frame](p *peer) F {
	p.t.Helper()
	for {
		frame, err := p.ReadFrame()
		require.NoError(p.t, err)
		if f, ok := frame.(F); ok {
			return f
		}
		if away, ok := frame.(*http2.GoAwayFrame); ok {
			p.t.Fatalf("told to go away: %s", away.DebugData())
		}
	}
}

// sync returns when the server has handled all that was sent.
func (p *peer) sync() {
	p.t.Helper()
	require.NoError(p.t, p.WritePing(false, [8]byte{}))
	next[*http2.PingFrame](p)
}
