package rig

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Link is a TCP relay that stands for the network between two processes.
type Link struct {
	// Addr is the host:port to use in place of the target.
	Addr string

	relays sync.WaitGroup
	// delay is the time.Duration that bytes take in each direction.
	delay atomic.Int64

	mu sync.Mutex
	// targets take the connections in turn.
	targets []string
	// recorded is what clients have sent, or nil if that is not kept.
	recorded *bytes.Buffer
	// open is closed while bytes may pass.
	open chan struct{}
	// epoch spans the connections accepted since the last Drop, which ends it.
	epoch    context.Context
	endEpoch context.CancelFunc
}

// NewLink relays each connection to target, a host:port.
func NewLink(tb TB, target string) *Link {
	tb.Helper()
	l := &Link{Addr: Addr(tb), targets: []string{target}, open: make(chan struct{})}
	close(l.open)
	l.epoch, l.endEpoch = context.WithCancel(context.Background())
	listener, err := net.Listen("tcp", l.Addr)
	if err != nil {
		tb.Fatalf("link to %s: %v", target, err)
	}
	var accepting sync.WaitGroup
	accepting.Go(func() { l.accept(listener) })
	tb.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
		l.Drop()
		l.relays.Wait()
	})
	return l
}

// SetRoundTrip delays all bytes by half of d in each direction. It does not limit their rate.
func (l *Link) SetRoundTrip(d time.Duration) { l.delay.Store(int64(d / 2)) }

// Cut stops all bytes and closes, in both directions. Connections stay open and
// new ones are accepted, so that neither end learns anything.
func (l *Link) Cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if isClosed(l.open) {
		l.open = make(chan struct{})
	}
}

// Heal undoes Cut. What was held back is delivered, as TCP would.
func (l *Link) Heal() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !isClosed(l.open) {
		close(l.open)
	}
}

// Drop closes every connection. New ones are still accepted.
func (l *Link) Drop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endEpoch()
	l.epoch, l.endEpoch = context.WithCancel(context.Background())
}

// Retarget sends new connections to addr. Call Drop to move the open ones.
func (l *Link) Retarget(addr string) { l.Balance(addr) }

// Balance makes the link a TCP balancer, which gives new connections to each of addrs
// in turn. It checks nobody's health, and leaves open connections where they are.
func (l *Link) Balance(addrs ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.targets = addrs
}

// Record keeps what clients send from now on. The result returns that.
func (l *Link) Record() (sent func() string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.recorded = new(bytes.Buffer)
	return func() string {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.recorded.String()
	}
}

type recorder struct{ link *Link }

func (r recorder) Write(p []byte) (int, error) {
	r.link.mu.Lock()
	defer r.link.mu.Unlock()
	if r.link.recorded != nil {
		r.link.recorded.Write(p)
	}
	return len(p), nil
}

func (l *Link) accept(listener net.Listener) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		l.mu.Lock()
		epoch := l.epoch
		l.mu.Unlock()
		l.relays.Go(func() { l.relay(epoch, client) })
	}
}

func (l *Link) relay(epoch context.Context, client net.Conn) {
	ctx, hangUp := context.WithCancel(epoch)
	defer hangUp()
	defer func() { _ = client.Close() }()
	if !l.pass(ctx) {
		return
	}
	l.mu.Lock()
	target := l.targets[0]
	l.targets = append(slices.Clone(l.targets[1:]), target)
	l.mu.Unlock()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	defer func() { _ = server.Close() }()

	l.relays.Go(func() { defer hangUp(); l.pump(ctx, server, io.TeeReader(client, recorder{l})) })
	l.relays.Go(func() { defer hangUp(); l.pump(ctx, client, server) })
	<-ctx.Done()
}

// packetsInFlight is how far a link with a delay reads ahead.
const packetsInFlight = 256

// A packet is what one read gave, and when it is to arrive.
type packet struct {
	data []byte
	due  time.Time
}

// pump copies until either side ends. Only a link with a delay reads ahead of its writes.
func (l *Link) pump(ctx context.Context, dst io.Writer, src io.Reader) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	deliver := func(p packet) {
		time.Sleep(time.Until(p.due))
		if !l.pass(ctx) {
			return
		}
		if _, err := dst.Write(p.data); err != nil {
			stop()
		}
	}
	var inFlight chan packet
	var delivering sync.WaitGroup
	buf := make([]byte, 32<<10)
	for ended := false; !ended && ctx.Err() == nil; {
		n, err := src.Read(buf)
		ended = err != nil
		delay := time.Duration(l.delay.Load())
		if delay > 0 && inFlight == nil {
			inFlight = make(chan packet, packetsInFlight)
			delivering.Go(func() {
				for p := range inFlight {
					deliver(p)
				}
			})
		}
		if inFlight == nil {
			deliver(packet{data: buf[:n]})
		} else {
			inFlight <- packet{bytes.Clone(buf[:n]), time.Now().Add(delay)}
		}
	}
	if inFlight != nil {
		close(inFlight)
		delivering.Wait()
	}
}

// pass waits while the link is cut, and reports whether the connection lives on.
func (l *Link) pass(ctx context.Context) bool {
	l.mu.Lock()
	open := l.open
	l.mu.Unlock()
	select {
	case <-open:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
