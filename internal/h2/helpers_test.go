package h2

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net"
	"net/http"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const patience = 30 * time.Second

// A setup says how a test's server differs from the usual one.
type setup struct {
	tls bool
	// hidden wraps each connection, as other listener wrappers do, which rules out the poller.
	hidden bool
	limits Limits
	adjust func(*http.Server)
	// earlier is the server to take over.
	earlier *Server
}

var transports = map[string]setup{
	"h2c": {}, "TLS": {tls: true}, "h2c, portable": {hidden: true}, "TLS, portable": {tls: true, hidden: true},
}

type testServer struct {
	t     testing.TB
	addr  string
	roots *x509.CertPool
	*Listener
	front *http.Server
}

type hidingListener struct{ net.Listener }

func (l hidingListener) Accept() (net.Conn, error) {
	nc, err := l.Listener.Accept()
	return struct{ net.Conn }{nc}, err
}

// routes are the handlers that most tests need.
func routes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("/hello", func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, "hello "+r.Proto) })
	mux.HandleFunc("/echo", func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	mux.HandleFunc("/wait", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	mux.HandleFunc("/endless", func(w http.ResponseWriter, _ *http.Request) {
		for chunk, err := make([]byte, 32<<10), error(nil); err == nil; {
			_, err = w.Write(chunk)
		}
	})
	return mux
}

func serve(t testing.TB, s setup, handler http.Handler) *testServer {
	t.Helper()
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server := &testServer{t: t, addr: inner.Addr().String()}
	if s.hidden {
		inner = hidingListener{inner}
	}
	if s.tls {
		certFile, keyFile, roots := rig.SelfSigned(t, "server")
		cert, err := tls.LoadX509KeyPair(certFile, keyFile)
		require.NoError(t, err)
		server.roots = roots
		inner = tls.NewListener(inner, &tls.Config{
			Certificates: []tls.Certificate{cert}, NextProtos: []string{"h2", "http/1.1"},
			CipherSuites: []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, tls.TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA},
		})
	}
	server.front = &http.Server{Handler: handler, MaxHeaderBytes: 16 << 10, ErrorLog: log.New(io.Discard, "", 0)}
	server.front.HTTP2 = &http.HTTP2Config{MaxConcurrentStreams: MaxStreams, MaxReceiveBufferPerStream: StreamWindow, MaxReceiveBufferPerConnection: ConnWindow}
	if s.adjust != nil {
		s.adjust(server.front)
	}
	limits := Limits{Connections: 10_000, Handshakes: 10_000, Stall: patience, Unread: patience, WriteIdle: patience}
	if s.limits != (Limits{}) {
		limits = s.limits
	}
	server.Listener = Listen(inner, Config{
		Limits: limits, HTTP: func() *http.Server { return server.front },
		InEffect: func() bool { return true },
		Admit:    func(net.Conn) bool { return false },
		Prepare:  func(*http.Request) {},
		Detaches: func(r *http.Request) bool { return r.URL.Path == "/detach" || r.URL.RawQuery == "queued" },
	}, s.earlier)
	go func() { _ = server.front.Serve(server.Listener) }()
	t.Cleanup(func() {
		_ = server.Close()
		if s.earlier == nil {
			await(t, "the server to finish", server.Server().Finished())
		}
	})
	return server
}

func await[T any](t testing.TB, what string, from <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-from:
	case <-time.After(patience):
		t.Fatalf("waited %s for %s", patience, what)
	}
	return v
}

func (s *testServer) url(path string) string {
	if s.roots != nil {
		return "https://" + s.addr + path
	}
	return "http://" + s.addr + path
}

// client returns a client with a connection of its own, for one major version of HTTP.
func (s *testServer) client(version int) *http.Client {
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: s.roots}, Protocols: new(http.Protocols)}
	transport.Protocols.SetHTTP1(version == 1)
	transport.Protocols.SetHTTP2(version == 2)
	transport.Protocols.SetUnencryptedHTTP2(version == 2)
	s.t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, Timeout: patience}
}

func (s *testServer) get(client *http.Client, path string) string {
	s.t.Helper()
	resp, err := client.Get(s.url(path))
	require.NoError(s.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(s.t, err)
	return string(body)
}

// requireHealthy has a new client send and get back more than any window or allowance.
func (s *testServer) requireHealthy() {
	s.t.Helper()
	sent, client := bytes.Repeat([]byte("health"), 100_000), s.client(2)
	defer client.CloseIdleConnections()
	resp, err := client.Post(s.url("/echo"), "text/plain", bytes.NewReader(sent))
	require.NoError(s.t, err)
	defer resp.Body.Close()
	got, err := io.ReadAll(resp.Body)
	require.NoError(s.t, err)
	require.True(s.t, bytes.Equal(sent, got))
}

func liveMemory() int64 {
	runtime.GC()
	runtime.GC() // Pools are emptied by the second.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

// A peer speaks frames, and keeps no rule but those that its test does.
type peer struct {
	t    testing.TB
	conn net.Conn
	*http2.Framer
	block   bytes.Buffer
	encoder *hpack.Encoder
	lastID  uint32
}

func (s *testServer) connect() net.Conn {
	s.t.Helper()
	nc, err := net.Dial("tcp", s.addr)
	require.NoError(s.t, err)
	require.NoError(s.t, nc.SetDeadline(time.Now().Add(patience)))
	s.t.Cleanup(func() { _ = nc.Close() })
	return nc
}

func (s *testServer) peer(settings ...http2.Setting) *peer {
	s.t.Helper()
	nc := s.connect()
	if s.roots != nil {
		nc = tls.Client(nc, &tls.Config{RootCAs: s.roots, ServerName: "127.0.0.1", NextProtos: []string{"h2"}})
	}
	return newPeer(s.t, nc, settings...)
}

func newPeer(t testing.TB, nc net.Conn, settings ...http2.Setting) *peer {
	t.Helper()
	p := &peer{t: t, conn: nc, Framer: http2.NewFramer(nc, nc)}
	p.encoder, p.ReadMetaHeaders, p.AllowIllegalWrites = hpack.NewEncoder(&p.block), hpack.NewDecoder(headerTableSize, nil), true
	_, err := io.WriteString(nc, http2.ClientPreface)
	require.NoError(t, err)
	require.NoError(t, p.WriteSettings(settings...))
	return p
}

func window(size uint32) http2.Setting {
	return http2.Setting{ID: http2.SettingInitialWindowSize, Val: size}
}

// encode takes names and values in turn.
func (p *peer) encode(fields ...string) []byte {
	p.block.Reset()
	for i := 0; i < len(fields); i += 2 {
		require.NoError(p.t, p.encoder.WriteField(hpack.HeaderField{Name: fields[i], Value: fields[i+1]}))
	}
	return p.block.Bytes()
}

func requestFor(path string, more ...string) []string {
	return append([]string{":method", "POST", ":scheme", "http", ":authority", "test", ":path", path}, more...)
}

func (p *peer) nextID() uint32 {
	p.lastID = (p.lastID + 1) | 1
	return p.lastID
}

// open starts a stream, whose ID is then lastID.
func (p *peer) open(endsStream bool, fields []string) error {
	return p.WriteHeaders(http2.HeadersFrameParam{StreamID: p.nextID(), BlockFragment: p.encode(fields...), EndStream: endsStream, EndHeaders: true})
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
	}
}

// sync returns when the server has handled all that was sent.
func (p *peer) sync() {
	p.t.Helper()
	require.NoError(p.t, p.WritePing(false, [8]byte{}))
	next[*http2.PingFrame](p)
}

// requireClosed reads until the server closes the connection.
func requireClosed(t testing.TB, nc net.Conn) {
	t.Helper()
	_, err := io.Copy(io.Discard, nc)
	if timeout, ok := err.(net.Error); ok { //nolint:errorlint // io.Copy returns the connection's own error.
		require.False(t, timeout.Timeout(), "the connection is still open")
	}
}
