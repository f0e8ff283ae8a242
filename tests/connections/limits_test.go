package connections

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/net/http2"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	watchPath = "/etcdserverpb.Watch/Watch"
	maxWindow = 1<<31 - 1
)

// widePeer lets the server send all that its socket takes.
func widePeer(t *testing.T, addr string) *peer {
	p := newPeer(t, addr, window(maxWindow))
	require.NoError(t, p.WriteWindowUpdate(0, maxWindow-1<<16))
	return p
}

func startBackend(t *testing.T, handler http.HandlerFunc) string {
	backend := httptest.NewServer(handler)
	t.Cleanup(backend.Close)
	return backend.Listener.Addr().String()
}

func TestASlowWatcherStaysAndAStoppedDownloadEndsAtWriteIdle(t *testing.T) {
	t.Parallel()
	endless := startBackend(t, func(w http.ResponseWriter, _ *http.Request) {
		for chunk, err := make([]byte, 32<<10), error(nil); err == nil; {
			_, err = w.Write(chunk)
		}
	})
	proxy := proxied(t, rig.ProxyOptions{Global: "servers {\ntimeouts {\nwrite_idle 1s\n}\n}", Site: "reverse_proxy /endless " + endless})
	watcher := widePeer(t, proxy.Addr)
	watcher.send(watcher.open(watchPath), create("key"))
	next[*http2.DataFrame](watcher)
	const events, size = 12, 1 << 20
	etcd := rig.Client(t, proxy.Options.Endpoints...)
	for range events {
		rig.Put(t, etcd, "key", strings.Repeat("v", size))
	}

	// Each download starts when the last has been closed, so the watcher outlasts write_idle thrice.
	const stalled = `caddy_etcd_connections_dropped_total{reason="stalled"}`
	received := 0
	for closed := range 3 {
		download := widePeer(t, proxy.Addr)
		require.NoError(t, download.WriteData(download.open("/endless"), true, nil))
		awaitMetric(t, proxy, stalled, float64(closed+1))
		received += len(next[*http2.DataFrame](watcher).Data())
	}
	for received < events*size {
		received += len(next[*http2.DataFrame](watcher).Data())
	}
	watcher.sync()
}

func TestAFullBudgetResetsTheStreamsThatFillIt(t *testing.T) {
	t.Parallel()
	const streamWindow, budget = 256 << 10, 256 << 20
	// forward_auth holds each request back, unread, until the backend answers.
	release := make(chan struct{})
	slow := startBackend(t, func(_ http.ResponseWriter, r *http.Request) {
		select {
		case <-release:
		case <-r.Context().Done():
		}
	})
	counting := startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		_, _ = fmt.Fprint(w, n)
	})
	proxy := proxied(t, rig.ProxyOptions{Site: fmt.Sprintf("forward_auth /held %s {\nuri /\n}\nreverse_proxy /held %s", slow, counting)})
	upload := func(p *peer) (id uint32) {
		id = p.open("/held")
		for frame, sent := make([]byte, 16<<10), 0; sent < streamWindow; sent += len(frame) {
			require.NoError(t, p.WriteData(id, false, frame))
		}
		return id
	}
	bystander := newPeer(t, proxy.Addr)
	id := upload(bystander)

	var hoarders []*peer
	for range 5 {
		hoarders = append(hoarders, newPeer(t, proxy.Addr))
	}
	for i := range budget / streamWindow {
		upload(hoarders[i%len(hoarders)])
	}
	rig.Eventually(t, "the budget to be full", func() bool { return proxy.Metric("caddy_etcd_unread_request_bytes") >= budget })
	bystander.sync()

	rig.Eventually(t, "the budget to be freed", func() bool { return proxy.Metric("caddy_etcd_unread_request_bytes") < budget/16 })
	for _, p := range hoarders {
		require.Equal(t, http2.ErrCodeInternal, next[*http2.RSTStreamFrame](p).ErrCode)
		p.sync()
		require.NoError(t, p.conn.Close())
	}
	rig.Eventually(t, "only the bystander's bytes to be left", func() bool { return proxy.Metric("caddy_etcd_unread_request_bytes") == streamWindow })
	close(release)
	require.NoError(t, bystander.WriteData(id, true, nil))
	require.Equal(t, fmt.Sprint(streamWindow), string(next[*http2.DataFrame](bystander).Data()))
}

func TestQuickCancelsAndSmallWindowsAreNoFlood(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})

	const size, frames = 100, 10_000
	narrow := newPeer(t, proxy.Addr, window(size))
	id := narrow.open(watchPath)
	narrow.send(id, create("large"))
	take := func() {
		length := next[*http2.DataFrame](narrow).Length
		require.NoError(t, narrow.WriteWindowUpdate(0, length))
		require.NoError(t, narrow.WriteWindowUpdate(id, length))
	}
	take()
	rig.Put(t, etcd.Client(), "large", strings.Repeat("v", size*frames))
	for range frames {
		take()
	}
	narrow.sync()

	impatient := dial(t, proxy.Addr, nil)
	watch := impatient.watch(t.Context(), "key")
	etcd.Freeze()
	var calling sync.WaitGroup
	for range 50 {
		calling.Go(func() {
			for range 400 {
				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(2*time.Millisecond, cancel)
				_, _ = pb.NewKVClient(impatient).Range(ctx, &pb.RangeRequest{Key: []byte("key")})
			}
		})
	}
	calling.Wait()
	etcd.Thaw()
	rig.Eventually(t, "etcd to be back", func() bool { return impatient.put("other") == nil })
	impatient.requireEvent(watch, "key")
	require.EqualValues(t, 1, impatient.dials.Load())
	require.Zero(t, proxy.Metric("caddy_etcd_connections_dropped_total"))
}

// limitsOf returns the streams, and the windows of a stream and of the connection, that a server allows.
func limitsOf(t *testing.T, addr string) [3]uint32 {
	p := newPeer(t, addr)
	settings := next[*http2.SettingsFrame](p)
	streams, _ := settings.Value(http2.SettingMaxConcurrentStreams)
	streamWindow, _ := settings.Value(http2.SettingInitialWindowSize)
	return [3]uint32{streams, streamWindow, 1<<16 - 1 + next[*http2.WindowUpdateFrame](p).Increment}
}

func TestOnlyAListenerWithAProxyHasItsLimits(t *testing.T) {
	t.Parallel()
	other := rig.Addr(t)
	site := func(directive string) string { return "http://" + other + " {\n" + directive + "\n}" }
	proxy := proxied(t, rig.ProxyOptions{GoServer: true, Sites: site("respond other")})
	for _, goServer := range []bool{true, false} {
		proxy.Change(func(o *rig.ProxyOptions) { o.GoServer = goServer })
		require.Equal(t, [3]uint32{250, 1 << 20, 1 << 20}, limitsOf(t, other))
		require.Equal(t, [3]uint32{10_000, 256 << 10, 64 << 20}, limitsOf(t, proxy.Addr))
	}

	// A client that connected before there was a proxy is moved to a connection with its limits.
	early := dial(t, other, nil)
	require.Error(t, early.put("key"))
	proxy.Change(func(o *rig.ProxyOptions) { o.Sites = site("etcd_proxy") })
	for range 300 {
		early.watch(rig.Bounded(t), "key")
	}
}

func TestFramesThatDoNoWorkAreLimited(t *testing.T) {
	t.Parallel()
	proxy := proxied(t, rig.ProxyOptions{Site: "reverse_proxy /trailers " + startBackend(t, func(w http.ResponseWriter, _ *http.Request) {
		w.(http.Flusher).Flush()
		w.Header().Set(http.TrailerPrefix+"Content-Length", "5")
		w.Header().Set(http.TrailerPrefix+"Kept", "yes")
	})})
	silent := connect(t, proxy.Addr)
	_, err := io.WriteString(silent, http2.ClientPreface)
	require.NoError(t, err)

	p := newPeer(t, proxy.Addr)
	require.NoError(t, p.WriteData(p.open("/trailers"), true, nil))
	next[*http2.MetaHeadersFrame](p)
	trailer := next[*http2.MetaHeadersFrame](p).Fields
	require.Len(t, trailer, 1)
	require.Equal(t, "kept", trailer[0].Name)

	var flood bytes.Buffer
	id, framer := p.open(watchPath), http2.NewFramer(&flood, nil)
	for range 50_000 {
		require.NoError(t, framer.WriteData(id, true, nil))
	}
	_, _ = flood.WriteTo(p.conn) // The server stops reading.
	awaitMetric(t, proxy, `caddy_etcd_connections_dropped_total{reason="flood"}`, 1)

	// This is well within the minute of read_header.
	awaitMetric(t, proxy, `caddy_etcd_connections_dropped_total{reason="stalled"}`, 1)
	_, err = io.Copy(io.Discard, silent)
	require.NoError(t, err)
}

func TestGRPCWithoutTLSNeedsNoOption(t *testing.T) {
	t.Parallel()
	// The rig leaves the protocols alone if the config has a servers block.
	proxy := proxied(t, rig.ProxyOptions{Global: "servers {\nmax_header_size 32KiB\n}"})
	for _, goServer := range []bool{false, true} {
		for _, option := range []string{"max_header_size 32KiB", "protocols h1 h2"} {
			proxy.Change(func(o *rig.ProxyOptions) { o.GoServer, o.Global = goServer, "servers {\n"+option+"\n}" })
			c := dial(t, proxy.Addr, nil)
			c.requireEvent(c.watch(rig.Bounded(t), "key"), "key")
		}
	}
	require.NotRegexp(t, `"level":"warn".*(h2c|HTTP/[23])`, proxy.Log())

	options := proxy.Options
	options.Global = "servers {\nprotocols h1\n}"
	require.ErrorContains(t, proxy.Reconfigure(options), "gRPC needs HTTP/2")
}
