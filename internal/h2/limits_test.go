package h2

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// These tests read the process's memory and counts, so none of them runs in parallel.

// briefly has limits that a test can wait for.
var briefly = Limits{Connections: 10_000, Handshakes: 10_000, Stall: time.Second, Unread: time.Second, WriteIdle: time.Second}

// watchDrops returns a function that waits until so many more connections have been dropped.
func watchDrops(t *testing.T, reason Reason) (await func(n int64)) {
	before := ReadStats().Dropped[reason]
	return func(n int64) {
		t.Helper()
		rig.Eventually(t, "a connection to be dropped as "+reason.String(), func() bool { return ReadStats().Dropped[reason] >= before+n })
	}
}

// watchMemory returns a function that fails if more than limit has been added.
func watchMemory(t *testing.T) (check func(limit int64)) {
	before := liveMemory()
	return func(limit int64) {
		t.Helper()
		require.Less(t, liveMemory()-before, limit)
	}
}

func TestFloodsEndTheirConnection(t *testing.T) {
	rig.Slow(t)
	openWaiting := func(p *peer) error { return p.open(false, requestFor("/wait")) }
	openBlock := func(p *peer) error { return p.WriteHeaders(http2.HeadersFrameParam{StreamID: 1}) }
	floods := map[string]struct{ first, again func(*peer) error }{
		"PING":     {again: func(p *peer) error { return p.WritePing(false, [8]byte{}) }},
		"SETTINGS": {again: func(p *peer) error { return p.WriteSettings(window(1)) }},
		"long SETTINGS": {again: func(p *peer) error {
			return p.WriteRawFrame(http2.FrameSettings, 0, 0, make([]byte, 6*(maxSettings+1)))
		}},
		"PRIORITY":                  {again: func(p *peer) error { return p.WritePriority(p.nextID(), http2.PriorityParam{}) }},
		"unknown frames":            {again: func(p *peer) error { return p.WriteRawFrame(0xee, 0, 0, nil) }},
		"empty DATA":                {openWaiting, func(p *peer) error { return p.WriteData(1, false, nil) }},
		"padding":                   {openWaiting, func(p *peer) error { return p.WriteDataPadded(1, false, nil, make([]byte, 255)) }},
		"empty CONTINUATION":        {openBlock, func(p *peer) error { return p.WriteContinuation(1, false, nil) }},
		"full CONTINUATION":         {openBlock, func(p *peer) error { return p.WriteContinuation(1, false, make([]byte, maxFrameSize)) }},
		"window updates":            {again: func(p *peer) error { return p.WriteWindowUpdate(0, 1) }},
		"empty last DATA":           {openWaiting, func(p *peer) error { return p.WriteData(1, true, nil) }},
		"DATA after the end":        {openWaiting, func(p *peer) error { return p.WriteData(1, true, []byte("x")) }},
		"resets of a closed stream": {openWaiting, func(p *peer) error { return p.WriteRSTStream(1, http2.ErrCodeCancel) }},
		"the server's resets": {again: func(p *peer) error {
			_ = openWaiting(p)
			return p.WriteWindowUpdate(p.lastID, 0)
		}},
		"malformed requests": {again: func(p *peer) error { return p.open(true, []string{":method", "GET"}) }},
	}
	for name, flood := range floods {
		t.Run(name, func(t *testing.T) {
			server := serve(t, setup{}, routes())
			checkMemory, awaitDrops, p := watchMemory(t), watchDrops(t, Flood), server.peer(window(0))
			if flood.first != nil {
				require.NoError(t, flood.first(p))
			}
			var told atomic.Bool
			go func() {
				for err := error(nil); err == nil && !told.Load(); {
					err = flood.again(p)
				}
			}()
			server.requireHealthy()
			away := next[*http2.GoAwayFrame](p)
			told.Store(true)
			require.Equal(t, http2.ErrCodeEnhanceYourCalm, away.ErrCode)
			require.NotEmpty(t, away.DebugData())
			awaitDrops(1)
			checkMemory(16 << 20)
			require.NoError(t, p.conn.Close())
		})
	}
}

func TestAnswersToRepliesAreNoFlood(t *testing.T) {
	p := serve(t, setup{}, detaching(nil)).peer(window(1 << 20))
	require.NoError(t, p.open(false, requestFor("/detach")))
	for range 2 * overheadBurst {
		require.NoError(t, p.WriteData(1, false, []byte("x")))
		next[*http2.DataFrame](p)
		require.NoError(t, p.WriteWindowUpdate(0, 1))
		require.NoError(t, p.WriteWindowUpdate(1, 1))
		require.NoError(t, p.WritePing(false, [8]byte{}))
	}
}

func TestWhatAClientDoesInEarnestIsNoFlood(t *testing.T) {
	rig.Slow(t)
	t.Run("cancelling calls at once", func(t *testing.T) {
		p := serve(t, setup{}, routes()).peer()
		for range 3 * overheadBurst {
			require.NoError(t, p.open(true, requestFor("/wait")))
			require.NoError(t, p.WriteRSTStream(p.lastID, http2.ErrCodeCancel))
		}
		p.sync()
	})
	t.Run("a small window", func(t *testing.T) {
		p := serve(t, setup{}, routes()).peer(window(100))
		require.NoError(t, p.open(true, requestFor("/endless")))
		for range 2 * overheadBurst {
			size := next[*http2.DataFrame](p).Length
			require.NoError(t, p.WriteWindowUpdate(0, size))
			require.NoError(t, p.WriteWindowUpdate(1, size))
		}
		p.sync()
	})
	t.Run("uploads that are answered early", func(t *testing.T) {
		p := serve(t, setup{}, routes()).peer()
		message := make([]byte, 100)
		for range 10 {
			require.NoError(t, p.open(false, requestFor("/hello")))
			require.Equal(t, http2.ErrCodeNo, next[*http2.RSTStreamFrame](p).ErrCode)
		}
		for id := uint32(1); id <= p.lastID; id += 2 {
			for range 2000 {
				require.NoError(t, p.WriteData(id, false, message))
			}
		}
		p.sync()
	})
}

func TestAStreamCountsUntilItsHandlerReturns(t *testing.T) {
	var running atomic.Int64
	release, mux := make(chan struct{}), routes()
	mux.HandleFunc("/deaf", func(http.ResponseWriter, *http.Request) {
		running.Add(1)
		<-release
	})
	server := serve(t, setup{}, mux)
	p := server.peer()
	p.sync()
	defer close(release)
	requireRefusal := func() {
		require.NoError(t, p.open(true, requestFor("/deaf")))
		require.Equal(t, http2.ErrCodeRefusedStream, next[*http2.RSTStreamFrame](p).ErrCode)
	}
	for round := range int64(server.flow.maxActive() / MaxStreams) {
		first := (p.lastID + 1) | 1
		for range MaxStreams {
			require.NoError(t, p.open(true, requestFor("/deaf")))
		}
		rig.Eventually(t, "every handler to run", func() bool { return running.Load() == (round+1)*MaxStreams })
		last := p.lastID
		requireRefusal()
		for id := first; id <= last; id += 2 {
			require.NoError(t, p.WriteRSTStream(id, http2.ErrCodeCancel))
		}
	}
	requireRefusal()
	server.requireHealthy()
}

func TestOpeningsThatAreStuckHoldUpNobody(t *testing.T) {
	server := serve(t, setup{}, detaching(nil))
	stuck, other := server.peer(), server.peer()
	for range 10 * maxRunning {
		require.NoError(t, stuck.open(true, requestFor("/wait?queued")))
	}
	server.requireHealthy()
	require.NoError(t, other.open(true, requestFor("/detach")))
	require.Equal(t, "200", next[*http2.MetaHeadersFrame](other).PseudoValue("status"))
	stuck.sync()
}

func TestHeadersThatGrowWhenDecodedAreRefused(t *testing.T) {
	server := serve(t, setup{}, routes())
	checkMemory, p := watchMemory(t), server.peer()
	// Each repeat of the field is one byte on the wire.
	bomb := requestFor("/hello")
	for range 10_000 {
		bomb = append(bomb, "bomb", strings.Repeat("b", 3000))
	}
	for _, fields := range [][]string{bomb, requestFor("/hello", "trailer", strings.Repeat("a,", 4000))} {
		require.NoError(t, p.open(true, fields))
		require.Equal(t, "431", next[*http2.MetaHeadersFrame](p).PseudoValue("status"))
	}
	require.NoError(t, p.open(true, requestFor("/hello", "bomb", strings.Repeat("b", 3000))))
	require.Equal(t, "200", next[*http2.MetaHeadersFrame](p).PseudoValue("status"))
	checkMemory(4 << 20)

	const tableOfOneMiB = "\x3f\xe1\xff\x3f"
	require.NoError(t, p.WriteHeaders(http2.HeadersFrameParam{StreamID: p.nextID(), BlockFragment: []byte(tableOfOneMiB), EndHeaders: true}))
	require.Equal(t, http2.ErrCodeCompression, next[*http2.GoAwayFrame](p).ErrCode)
	server.requireHealthy()
}

func TestMalformedRequestsReachNoHandler(t *testing.T) {
	line := func(method, scheme, path string) []string {
		return []string{":method", method, ":scheme", scheme, ":authority", "test", ":path", path}
	}
	var reached atomic.Bool
	p := serve(t, setup{}, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Store(true) })).peer()
	for name, fields := range map[string][]string{
		"a line break in a value":   requestFor("/", "a", "b\r\nc: d"),
		"a zero in a value":         requestFor("/", "a", "b\x00"),
		"a line break in a name":    requestFor("/", "a\r\nb", "c"),
		"a colon in a name":         requestFor("/", "a:b", "c"),
		"upper case":                requestFor("/", "Content-Length", "0"),
		"no name":                   requestFor("/", "", "a"),
		"Transfer-Encoding":         requestFor("/", "transfer-encoding", "chunked"),
		"Connection":                requestFor("/", "connection", "a"),
		"Upgrade":                   requestFor("/", "upgrade", "h2c"),
		"TE":                        requestFor("/", "te", "gzip"),
		"a length without a body":   requestFor("/", "content-length", "5"),
		"two lengths":               requestFor("/", "content-length", "0", "content-length", "5"),
		"a signed length":           requestFor("/", "content-length", "+0"),
		"two paths":                 requestFor("/", ":path", "/other"),
		"a late pseudo-header":      {":method", "GET", ":scheme", "http", "a", "b", ":path", "/"},
		"an unknown pseudo-header":  requestFor("/", ":protocol", "websocket"),
		"a space in the method":     line("GET /admin HTTP/1.1", "http", "/"),
		"a space in the path":       line("GET", "http", "/?a HTTP/1.0"),
		"a tab in the path":         line("GET", "http", "/?a\tb"),
		"a URL as the path":         line("GET", "http", "http://other/"),
		"a star without OPTIONS":    line("GET", "http", "*"),
		"another scheme":            line("GET", "ftp", "/"),
		"a line break in authority": {":method", "GET", ":scheme", "http", ":authority", "a\r\nb: c", ":path", "/"},
		"CONNECT with a path":       line("CONNECT", "http", "/"),
	} {
		require.NoError(t, p.open(true, fields))
		require.Equal(t, http2.ErrCodeProtocol, next[*http2.RSTStreamFrame](p).ErrCode, name)
		require.False(t, reached.Load(), name)
	}
}

func TestABodyMustHaveItsDeclaredLength(t *testing.T) {
	read := make(chan error, 1)
	p := serve(t, setup{}, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		_, err := io.ReadAll(r.Body)
		read <- err
	})).peer()
	for _, body := range []string{"four", "sixsix"} {
		require.NoError(t, p.open(false, requestFor("/", "content-length", "5")))
		next[*http2.MetaHeadersFrame](p)
		require.NoError(t, p.WriteData(p.lastID, true, []byte(body)))
		require.Equal(t, http2.ErrCodeProtocol, next[*http2.RSTStreamFrame](p).ErrCode)
		require.Error(t, await(t, "the handler", read))
	}
}

func TestAPeerThatDoesNotReadIsDropped(t *testing.T) {
	rig.Slow(t)
	for name, attack := range map[string]func(*peer) error{
		"one long response": func(p *peer) error { return p.open(true, requestFor("/timed")) },
		"many short responses": func(p *peer) (err error) {
			for err == nil {
				err = p.open(true, requestFor("/large-header"))
				// Without a pause, refused streams would make it a flood.
				time.Sleep(50 * time.Microsecond)
			}
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			mux := routes()
			mux.HandleFunc("/large-header", func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Large", strings.Repeat("~", 8000)) })
			mux.HandleFunc("/timed", func(w http.ResponseWriter, _ *http.Request) {
				for chunk, err := make([]byte, 32<<10), error(nil); err == nil; {
					_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(briefly.WriteIdle))
					_, err = w.Write(chunk)
				}
			})
			server := serve(t, setup{limits: briefly}, mux)
			checkMemory, awaitDrops, p := watchMemory(t), watchDrops(t, Stalled), server.peer(window(maxWindow))
			require.NoError(t, p.WriteWindowUpdate(0, maxWindow-defaultWindow))
			go func() { _ = attack(p) }()
			server.requireHealthy()
			checkMemory(16 << 20)
			awaitDrops(1)
		})
	}
}

func TestAConnectionIsReadWhileItsSocketIsFull(t *testing.T) {
	cancelled, mux := make(chan struct{}), routes()
	mux.HandleFunc("/cancelled", func(_ http.ResponseWriter, r *http.Request) {
		<-r.Context().Done()
		close(cancelled)
	})
	server := serve(t, setup{limits: Limits{Connections: 1, Handshakes: 1, Stall: 2 * patience}}, mux)
	p := server.peer(window(maxWindow))
	require.NoError(t, p.WriteWindowUpdate(0, maxWindow-defaultWindow))
	require.NoError(t, p.open(true, requestFor("/cancelled")))
	require.NoError(t, p.open(true, requestFor("/endless")))
	p.sync()
	c := server.server.snapshot()[0]
	rig.Eventually(t, "the socket to be full", func() (full bool) {
		c.locked(func() { full = c.senders != nil && c.sentAt.add(4*linger).passed() })
		return full
	})
	require.NoError(t, p.WriteSettings())
	rig.Eventually(t, "the connection to be parked", func() bool { time.Sleep(2 * linger); return c.parked.Load() || runtime.GOOS != "linux" })
	require.NoError(t, p.WriteRSTStream(1, http2.ErrCodeCancel))
	await(t, "the reset to be read", cancelled)
}

func TestAZeroWindowHoldsOnlyItsOwnStream(t *testing.T) {
	failed, mux := make(chan error, 1), routes()
	mux.HandleFunc("/timed", func(w http.ResponseWriter, _ *http.Request) {
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
		_, err := w.Write(make([]byte, 1<<20))
		failed <- err
	})
	server := serve(t, setup{}, mux)
	checkMemory, p := watchMemory(t), server.peer(window(0))
	for range 100 {
		require.NoError(t, p.open(true, requestFor("/endless")))
	}
	require.NoError(t, p.open(true, requestFor("/timed")))
	require.ErrorIs(t, await(t, "the write to fail", failed), os.ErrDeadlineExceeded)
	require.NoError(t, p.open(true, requestFor("/hello")))
	require.NoError(t, p.WriteWindowUpdate(p.lastID, 100))
	require.Equal(t, "hello HTTP/2.0", string(next[*http2.DataFrame](p).Data()))
	server.requireHealthy()
	checkMemory(16 << 20)
}

func TestSlowPeersAreDropped(t *testing.T) {
	rig.Slow(t)
	write := func(nc net.Conn, text string) net.Conn {
		_, err := io.WriteString(nc, text)
		require.NoError(t, err)
		return nc
	}
	hurried := func(s *http.Server) { s.ReadHeaderTimeout = briefly.Stall }
	plain, secure := serve(t, setup{limits: briefly, adjust: hurried}, routes()), serve(t, setup{tls: true, adjust: hurried}, routes())
	unfinished := plain.peer()
	require.NoError(t, unfinished.WriteHeaders(http2.HeadersFrameParam{StreamID: 1}))
	dribbling := plain.peer()
	go func() {
		for _, err := dribbling.conn.Write([]byte{0, 0x40, 0, 0xee, 0, 0, 0, 0, 0}); err == nil; _, err = dribbling.conn.Write([]byte{0}) {
			time.Sleep(linger / 5)
		}
	}()
	slow := []net.Conn{
		plain.connect(), write(plain.connect(), http2.ClientPreface[:10]), write(plain.connect(), http2.ClientPreface),
		write(plain.peer().conn, "\x00\x00"), unfinished.conn, dribbling.conn,
		secure.connect(), write(secure.connect(), "\x16\x03\x01\x02\x00"),
	}
	quiet := plain.peer()
	plain.requireHealthy()
	secure.requireHealthy()
	for _, nc := range slow {
		requireClosed(t, nc)
	}
	quiet.sync()
}

func TestASlowBodyFailsItsRead(t *testing.T) {
	failed := make(chan error, 1)
	p := serve(t, setup{adjust: func(s *http.Server) { s.ReadTimeout = 100 * time.Millisecond }},
		http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			_, err := io.ReadAll(r.Body)
			failed <- err
		})).peer()
	require.NoError(t, p.open(false, requestFor("/")))
	require.ErrorIs(t, await(t, "the read to fail", failed), os.ErrDeadlineExceeded)
}

// hoard fills the windows of so many streams whose handlers do not read.
func (p *peer) hoard(streams int) (err error) {
	frame := make([]byte, maxFrameSize)
	for i := 0; i < streams && err == nil; i++ {
		err = p.open(false, requestFor("/wait"))
		for sent := 0; sent < StreamWindow && err == nil; sent += len(frame) {
			err = p.WriteData(p.lastID, false, frame)
		}
	}
	return err
}

func TestWindowsAreEnforced(t *testing.T) {
	p := serve(t, setup{}, routes()).peer()
	require.NoError(t, p.hoard(1))
	require.NoError(t, p.WriteData(1, false, []byte("x")))
	require.Equal(t, http2.ErrCodeFlowControl, next[*http2.RSTStreamFrame](p).ErrCode)
	require.NoError(t, p.hoard(ConnWindow/StreamWindow+1))
	require.Equal(t, http2.ErrCodeFlowControl, next[*http2.GoAwayFrame](p).ErrCode)
	require.Zero(t, ReadStats().UnreadBytes)
}

func TestUnreadRequestsShareOneBudget(t *testing.T) {
	rig.Slow(t)
	const peers = 8 // They would hold twice the budget.
	limits := briefly
	limits.Stall, limits.Unread = patience, 3*time.Second
	server := serve(t, setup{limits: limits}, routes())
	checkMemory := watchMemory(t)
	for range peers {
		p := server.peer()
		go func() { _ = p.hoard(ConnWindow / StreamWindow) }()
	}
	rig.Eventually(t, "the budget to be full", func() bool { return ReadStats().UnreadBytes > maxUnread })
	server.requireHealthy()
	require.LessOrEqual(t, ReadStats().UnreadBytes, int64(maxUnread+peers*(StreamWindow+largeInput)))
	checkMemory(maxUnread * 3 / 2)
	rig.Eventually(t, "the budget to have room", func() bool { return ReadStats().UnreadBytes < maxUnread })
}

func TestConnectionsAreCounted(t *testing.T) {
	server := serve(t, setup{limits: Limits{Connections: 2, Handshakes: 10, Stall: patience}}, routes())
	awaitDrops, first := watchDrops(t, TooManyConnections), server.peer()
	first.sync()
	second := server.peer()
	second.sync()
	third := server.connect()
	_, err := io.WriteString(third, http2.ClientPreface)
	require.NoError(t, err)
	requireClosed(t, third)
	awaitDrops(1)
	require.Equal(t, "hello HTTP/1.1", server.get(server.client(1), "/hello"))
	second.sync()
	require.NoError(t, first.conn.Close())
	rig.Eventually(t, "the connection to be let go", func() bool { return len(server.server.snapshot()) == 1 })
	server.requireHealthy()
}

func TestSilentHandshakesGiveWayToNewOnes(t *testing.T) {
	server := serve(t, setup{tls: true, limits: Limits{Connections: 100, Handshakes: 5, Stall: patience}}, routes())
	established, awaitDrops := server.peer(), watchDrops(t, TooManyHandshakes)
	established.sync()
	oldest := server.connect()
	for range 10 {
		server.connect()
	}
	awaitDrops(6)
	established.sync()
	rig.Eventually(t, "a handshake to be let in", func() bool {
		return tls.Client(server.connect(), &tls.Config{RootCAs: server.roots, ServerName: "127.0.0.1"}).Handshake() == nil
	})
	requireClosed(t, oldest)
}

func TestAHandlersPanicEndsOnlyItsStream(t *testing.T) {
	mux := routes()
	mux.HandleFunc("/panic", func(http.ResponseWriter, *http.Request) { panic("in a handler") })
	p := serve(t, setup{}, mux).peer()
	require.NoError(t, p.open(true, requestFor("/panic")))
	require.Equal(t, http2.ErrCodeInternal, next[*http2.RSTStreamFrame](p).ErrCode)
	require.NoError(t, p.open(true, requestFor("/hello")))
	require.Equal(t, "hello HTTP/2.0", string(next[*http2.DataFrame](p).Data()))
}

func TestAHooksPanicEndsOnlyItsConnection(t *testing.T) {
	var armed atomic.Bool
	server := serve(t, setup{adjust: func(s *http.Server) {
		s.ConnState = func(net.Conn, http.ConnState) {
			if armed.Load() {
				panic("in a hook")
			}
		}
	}}, routes())
	bystander := server.peer()
	bystander.sync()
	armed.Store(true)
	requireClosed(t, server.peer().conn)
	armed.Store(false)
	bystander.sync()
	rig.Eventually(t, "the connection to be let go", func() bool { return len(server.server.snapshot()) == 1 })
}

func TestATrailerCannotDescribeTheBody(t *testing.T) {
	p := serve(t, setup{}, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.(http.Flusher).Flush()
		for _, name := range []string{"Content-Length", "content-length", "Content-Type", "Kept"} {
			w.Header()[http.TrailerPrefix+name] = []string{"5"}
		}
	})).peer()
	require.NoError(t, p.open(true, requestFor("/")))
	next[*http2.MetaHeadersFrame](p)
	require.Equal(t, []hpack.HeaderField{{Name: "kept", Value: "5"}}, next[*http2.MetaHeadersFrame](p).Fields)
}
