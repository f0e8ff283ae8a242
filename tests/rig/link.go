package rig

import (
	"context"
	"net"
	"sync"
)

// A Link is a TCP relay that stands for the network between two processes.
type Link struct {
	// Addr is the host:port to use in place of the target.
	Addr string

	relays sync.WaitGroup

	mu     sync.Mutex
	target string
	// open is closed while bytes may pass.
	open chan struct{}
	// epoch spans the connections accepted since the last Drop, which ends it.
	epoch    context.Context
	endEpoch context.CancelFunc
}

// NewLink relays each connection to target, a host:port.
func NewLink(tb TB, target string) *Link {
	tb.Helper()
	l := &Link{Addr: Addr(tb), target: target, open: make(chan struct{})}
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
func (l *Link) Retarget(addr string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.target = addr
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
	target := l.target
	l.mu.Unlock()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	defer func() { _ = server.Close() }()

	l.relays.Go(func() { defer hangUp(); l.pump(ctx, server, client) })
	l.relays.Go(func() { defer hangUp(); l.pump(ctx, client, server) })
	<-ctx.Done()
}

func (l *Link) pump(ctx context.Context, dst, src net.Conn) {
	buf := make([]byte, 32<<10)
	for {
		n, readErr := src.Read(buf)
		if !l.pass(ctx) {
			return
		}
		if _, err := dst.Write(buf[:n]); err != nil || readErr != nil {
			return
		}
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
