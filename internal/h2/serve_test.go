package h2

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestBothVersionsShareAListener(t *testing.T) {
	for name, s := range transports {
		t.Run(name, func(t *testing.T) {
			mux := routes()
			mux.HandleFunc("/who", func(w http.ResponseWriter, r *http.Request) {
				_, _ = fmt.Fprint(w, r.Proto, " ", StreamOf(r.Context()) != nil, " ", r.TLS != nil)
			})
			server := serve(t, s, mux)
			require.Equal(t, fmt.Sprint("HTTP/1.1 false ", s.tls), server.get(server.client(1), "/who"))
			require.Equal(t, fmt.Sprint("HTTP/2.0 true ", s.tls), server.get(server.client(2), "/who"))
		})
	}
}

func TestBodiesOfAnySizeComeBackWhole(t *testing.T) {
	for name, s := range transports {
		t.Run(name, func(t *testing.T) {
			server := serve(t, s, routes())
			client := server.client(2)
			server.get(client, "/hello")
			var callers sync.WaitGroup
			for seed := range uint64(16) {
				callers.Go(func() {
					source := rand.NewChaCha8([32]byte{byte(seed)})
					random := rand.New(source)
					for range 10 {
						sent := make([]byte, random.IntN(1<<random.IntN(21)))
						_, _ = source.Read(sent)
						resp, err := client.Post(server.url("/echo"), "", bytes.NewReader(sent))
						if !assert.NoError(t, err) {
							return
						}
						got, err := io.ReadAll(resp.Body)
						assert.NoError(t, resp.Body.Close())
						assert.NoError(t, err)
						assert.True(t, bytes.Equal(sent, got), "seed %d: sent %d bytes, got %d", seed, len(sent), len(got))
					}
				})
			}
			callers.Wait()
			require.Zero(t, ReadStats().UnreadBytes)
		})
	}
}

// The pauses are the input here: each lets the connection be parked in the middle of a frame.
func TestAFrameMayBeCutAnywhereByParking(t *testing.T) {
	for name, s := range transports {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := serve(t, s, routes()).peer()
			var wire bytes.Buffer
			framer := http2.NewFramer(&wire, nil)
			block := p.encode(requestFor("/echo")...)
			require.NoError(t, framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: block[:3]}))
			require.NoError(t, framer.WriteContinuation(1, true, block[3:]))
			require.NoError(t, framer.WriteData(1, true, []byte("whole")))
			for wire.Len() > 0 {
				_, err := p.conn.Write(wire.Next(min(4, max(1, wire.Len()-1))))
				require.NoError(t, err)
				time.Sleep(2 * linger)
			}
			require.Equal(t, "whole", string(next[*http2.DataFrame](p).Data()))
		})
	}
}

// An echoOwner sends back what it gets, and finishes when its peer does.
type echoOwner struct {
	stream  *Stream
	ctx     context.Context
	stalled chan struct{}
}

func (o *echoOwner) Stalled() {
	select {
	case o.stalled <- struct{}{}:
	default:
	}
}

func (o *echoOwner) Run() {
	buf := make([]byte, 1024)
	for {
		n, err := o.stream.ReadAvailable(buf)
		switch {
		case err != nil:
			o.stream.Finish(http.Header{"Cancelled": {fmt.Sprint(o.ctx.Err() != nil)}})
			return
		case n == 0:
			_ = o.stream.Flush()
			return
		}
		_, _ = o.stream.Write(buf[:n])
	}
}

// detaching adds /detach to routes. The handler answers with the query's status, if it has one.
func detaching(stalled chan struct{}) http.Handler {
	mux := routes()
	mux.HandleFunc("/detach", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancelCause(context.Background())
		stream := StreamOf(r.Context())
		stream.Detach(&echoOwner{stream, ctx, stalled}, cancel)
		switch r.URL.RawQuery {
		case "refuse":
			w.WriteHeader(http.StatusForbidden)
		case "panic":
			panic("after detaching")
		default:
			w.WriteHeader(http.StatusOK)
		}
	})
	return mux
}

func awaitNoneDetached(t *testing.T) {
	t.Helper()
	rig.Eventually(t, "every owner to finish", func() bool { return ReadStats().DetachedStreams == 0 })
}

func TestIdleDetachedStreamsHoldNoGoroutine(t *testing.T) {
	rig.Slow(t)
	if runtime.GOOS != "linux" {
		t.Skip("without epoll, each connection keeps one")
	}
	for _, secure := range []bool{false, true} {
		const connections = 300
		server, before := serve(t, setup{tls: secure}, detaching(nil)), runtime.NumGoroutine()
		peers := make([]*peer, connections)
		exchange := func(text string) {
			for _, p := range peers {
				require.NoError(t, p.WriteData(1, false, []byte(text)))
				require.Equal(t, text, string(next[*http2.DataFrame](p).Data()))
			}
		}
		for i := range peers {
			peers[i] = server.peer()
			require.NoError(t, peers[i].open(false, requestFor("/detach")))
		}
		exchange("before")
		rig.Eventually(t, "the goroutines to end", func() bool { return runtime.NumGoroutine() < before+5 })
		require.EqualValues(t, connections, ReadStats().DetachedStreams)
		exchange("after")
		for _, p := range peers {
			require.NoError(t, p.conn.Close())
		}
		awaitNoneDetached(t)
	}
}

func TestADetachedStreamEndsInEveryWay(t *testing.T) {
	stalled := make(chan struct{}, 1)
	p := serve(t, setup{}, detaching(stalled)).peer(window(4))

	require.NoError(t, p.open(true, requestFor("/detach")))
	only := next[*http2.MetaHeadersFrame](p)
	require.True(t, only.StreamEnded(), "with no body, the trailer is a part of the header")
	require.Equal(t, "200", only.PseudoValue("status"))
	require.Equal(t, "cancelled", only.Fields[len(only.Fields)-1].Name)

	require.NoError(t, p.open(false, requestFor("/detach")))
	require.NoError(t, p.WriteData(p.lastID, true, []byte("too long")))
	require.Equal(t, "too ", string(next[*http2.DataFrame](p).Data()))
	await(t, "the owner to be told of the stall", stalled)
	require.NoError(t, p.WriteWindowUpdate(p.lastID, 4))
	require.Equal(t, "long", string(next[*http2.DataFrame](p).Data()))
	require.Equal(t, "false", next[*http2.MetaHeadersFrame](p).Fields[0].Value)

	require.NoError(t, p.open(false, requestFor("/detach")))
	require.NoError(t, p.WriteData(p.lastID, false, []byte("too long")))
	next[*http2.DataFrame](p)
	require.NoError(t, p.WriteRSTStream(p.lastID, http2.ErrCodeCancel))
	awaitNoneDetached(t)

	require.NoError(t, p.open(false, requestFor("/detach?refuse")))
	require.Equal(t, "403", next[*http2.MetaHeadersFrame](p).PseudoValue("status"))
	require.Equal(t, http2.ErrCodeNo, next[*http2.RSTStreamFrame](p).ErrCode)
	require.NoError(t, p.open(false, requestFor("/detach?panic")))
	require.Equal(t, http2.ErrCodeInternal, next[*http2.RSTStreamFrame](p).ErrCode)
	awaitNoneDetached(t)
}

func saying(text string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = fmt.Fprint(w, text, " ", r.RemoteAddr) })
}

func TestTheNewestListenerServesEveryConnection(t *testing.T) {
	first := serve(t, setup{}, saying("first"))
	client := first.client(2)
	_, remote, _ := strings.Cut(first.get(client, "/"), " ")

	failed := serve(t, setup{earlier: first.Server()}, saying("failed"))
	require.Equal(t, "failed "+remote, first.get(client, "/"))
	require.NoError(t, failed.Close())
	require.Equal(t, "first "+remote, first.get(client, "/"))

	second := serve(t, setup{earlier: first.Server()}, saying("second"))
	require.NoError(t, first.Close())
	require.Equal(t, "second "+remote, first.get(client, "/"))

	require.NoError(t, second.Close())
	await(t, "the connection to end", first.Server().Finished())
	require.NotSame(t, first.Server(), serve(t, setup{earlier: first.Server()}, routes()).Server())
}

func TestADrainingConnectionFinishesItsRequests(t *testing.T) {
	server := serve(t, setup{}, routes())
	p, silent := server.peer(), server.connect()
	require.NoError(t, p.open(false, requestFor("/echo")))
	p.sync()
	require.NoError(t, server.Close())
	away := next[*http2.GoAwayFrame](p)
	require.Equal(t, http2.ErrCodeNo, away.ErrCode)
	require.EqualValues(t, 1, away.LastStreamID)

	require.NoError(t, p.open(true, requestFor("/hello")))
	require.Equal(t, http2.ErrCodeRefusedStream, next[*http2.RSTStreamFrame](p).ErrCode)
	require.NoError(t, p.WriteData(1, true, []byte("last")))
	require.Equal(t, "last", string(next[*http2.DataFrame](p).Data()))
	requireClosed(t, p.conn)
	requireClosed(t, silent)
}

func TestHooksSeeAConnectionAndCanCloseIt(t *testing.T) {
	type key struct{}
	states := make(chan http.ConnState, 10)
	server := serve(t, setup{adjust: func(s *http.Server) {
		s.ConnState = func(_ net.Conn, state http.ConnState) { states <- state }
		s.ConnContext = func(ctx context.Context, nc net.Conn) context.Context { return context.WithValue(ctx, key{}, nc) }
	}}, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/close" {
			assert.NoError(t, r.Context().Value(key{}).(net.Conn).Close())
			<-r.Context().Done()
		}
	}))
	p := server.peer()
	require.NoError(t, p.open(true, requestFor("/")))
	next[*http2.MetaHeadersFrame](p)
	require.NoError(t, p.open(true, requestFor("/close")))
	requireClosed(t, p.conn)
	for _, want := range []http.ConnState{http.StateNew, http.StateActive, http.StateIdle, http.StateActive, http.StateClosed} {
		require.Equal(t, want, await(t, want.String(), states))
	}
}

func TestTheServersTimeoutsApply(t *testing.T) {
	const short = 100 * time.Millisecond
	t.Run("idle", func(t *testing.T) {
		server := serve(t, setup{adjust: func(s *http.Server) { s.IdleTimeout = short }}, detaching(nil))
		busy := server.peer()
		require.NoError(t, busy.open(false, requestFor("/detach")))
		require.Equal(t, http2.ErrCodeNo, next[*http2.GoAwayFrame](server.peer()).ErrCode)
		require.NoError(t, busy.open(true, requestFor("/hello")))
		require.Equal(t, "hello HTTP/2.0", string(next[*http2.DataFrame](busy).Data()))
		require.NoError(t, busy.WriteRSTStream(1, http2.ErrCodeCancel))
		next[*http2.GoAwayFrame](busy)
	})
	t.Run("write", func(t *testing.T) {
		p := serve(t, setup{adjust: func(s *http.Server) { s.WriteTimeout = short }}, routes()).peer()
		require.NoError(t, p.open(true, requestFor("/wait")))
		require.Equal(t, http2.ErrCodeInternal, next[*http2.RSTStreamFrame](p).ErrCode)
	})
}

func TestAWeakCipherIsRefused(t *testing.T) {
	server := serve(t, setup{tls: true}, routes())
	for suite, allowed := range map[uint16]bool{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256: true, tls.TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA: false} {
		p := newPeer(t, tls.Client(server.connect(), &tls.Config{
			RootCAs: server.roots, ServerName: "127.0.0.1", NextProtos: []string{"h2"}, MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{suite},
		}))
		if allowed {
			p.sync()
		} else {
			require.Equal(t, http2.ErrCodeInadequateSecurity, next[*http2.GoAwayFrame](p).ErrCode)
		}
	}
}

func BenchmarkRequest(b *testing.B) {
	ours := serve(b, setup{}, routes())
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(b, err)
	theirs := &http.Server{Handler: routes(), Protocols: new(http.Protocols)}
	theirs.Protocols.SetUnencryptedHTTP2(true)
	go func() { _ = theirs.Serve(inner) }()
	b.Cleanup(func() { _ = theirs.Close() })

	for name, addr := range map[string]string{"h2": ours.addr, "net/http": inner.Addr().String()} {
		b.Run(name, func(b *testing.B) {
			p := (&testServer{t: b, addr: addr}).peer()
			require.NoError(b, p.WriteWindowUpdate(0, 1<<30))
			b.ReportAllocs()
			for b.Loop() {
				require.NoError(b, p.open(true, requestFor("/hello")))
				next[*http2.DataFrame](p)
			}
		})
	}
}
