package rig

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"
	"time"
)

// A Relay is an HTTP/2 proxy in front of a gRPC server, as nginx might be. Unlike a
// Link it knows the methods, and so can hold up one and not the others.
type Relay struct {
	// Addr is the host:port to use in place of the target.
	Addr string

	mu sync.Mutex
	// held has a channel for each method that is held, which is closed on its release.
	held   map[string]chan struct{}
	calls  map[string]int
	delays map[string]time.Duration
}

// NewRelay relays each call to target, a host:port that speaks h2c.
func NewRelay(tb TB, target string) *Relay {
	tb.Helper()
	r := &Relay{Addr: Addr(tb), held: map[string]chan struct{}{}, calls: map[string]int{}, delays: map[string]time.Duration{}}
	h2c := new(http.Protocols)
	h2c.SetUnencryptedHTTP2(true)
	transport := &http.Transport{Protocols: h2c}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: target})
	proxy.Transport, proxy.FlushInterval, proxy.ErrorLog = transport, -1, log.New(io.Discard, "", 0)
	proxy.ModifyResponse = func(resp *http.Response) error {
		// A status that comes with no message would be flushed as a header, and lost.
		for _, name := range []string{"Grpc-Status", "Grpc-Message"} {
			if values := resp.Header[name]; values != nil {
				resp.Header[http.TrailerPrefix+name] = values
				delete(resp.Header, name)
			}
		}
		resp.Body = heldBody{resp.Body, r, resp.Request}
		return nil
	}
	counted := http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.mu.Lock()
		r.calls[req.URL.Path]++
		delay := r.delays[req.URL.Path]
		r.mu.Unlock()
		time.Sleep(delay)
		proxy.ServeHTTP(w, req)
	})
	listener, err := net.Listen("tcp", r.Addr)
	if err != nil {
		tb.Fatalf("relay to %s: %v", target, err)
	}
	server := &http.Server{Protocols: h2c, Handler: counted}
	go func() { _ = server.Serve(listener) }()
	tb.Cleanup(func() {
		_ = server.Close()
		transport.CloseIdleConnections()
	})
	return r
}

// Calls counts the calls of a method, by its full name, that have begun.
func (r *Relay) Calls(method string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.calls[method]
}

// Delay makes each later call of a method wait before it is passed on.
func (r *Relay) Delay(method string, delay time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.delays[method] = delay
}

// Hold keeps back the replies of a method, those of open streams too, until release.
func (r *Relay) Hold(method string) (release func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	released := make(chan struct{})
	r.held[method] = released
	return func() { close(released) }
}

type heldBody struct {
	io.ReadCloser
	relay   *Relay
	request *http.Request
}

func (b heldBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.relay.mu.Lock()
	released := b.relay.held[b.request.URL.Path]
	b.relay.mu.Unlock()
	if released != nil {
		select {
		case <-released:
		case <-b.request.Context().Done():
			return 0, b.request.Context().Err()
		}
	}
	return n, err
}
