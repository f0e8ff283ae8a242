package h2

import (
	"container/list"
	"context"
	"crypto/tls"
	"net"
	"runtime"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// Go runs goroutines roughly in the order in which they became ready. If a storm of new
// connections or streams were let in at once, an event for an established client would
// wait behind all of it at every step. So new work waits here, where it is not ready to
// run, and the scheduler's queue stays short.

// A gate bounds the goroutines that have been started through it and have yet to run. Those
// who wait for it go in order, so that busy connections take turns.
type gate chan struct{}

// The poller has a gate of its own, so that it does not queue behind the readers that it started.
var readerGate, streamGate = make(gate, 64), make(gate, 64)

func (g gate) start(f func()) {
	g <- struct{}{}
	contain.Warm(func() {
		<-g
		f()
	})
}

// A queue runs tasks a few at a time, in order, and never makes its caller wait. It is for tasks
// that take shared locks or ask etcd something. Those would pass a gate as soon as they block,
// and thousands of them would then stand before every lock.
type queue struct {
	mu      sync.Mutex
	running int
	waiting list.List
}

// openings are requests that are going to detach, and endings are detached streams that have been
// told to end.
var openings, endings queue

// queueTurn is how long a task counts as running, so that those which are stuck hold up no others for long.
const queueTurn = 20 * time.Millisecond

// maxRunning is enough to keep the cores busy while tasks wait for etcd.
var maxRunning = 32 * runtime.GOMAXPROCS(0)

func (q *queue) add(task func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.running == maxRunning {
		q.waiting.PushBack(task)
		return
	}
	q.running++
	q.start(task)
}

func (q *queue) start(task func()) {
	contain.Warm(func() {
		overdue := contain.After(queueTurn, q.passTurn)
		defer func() {
			if overdue.Stop() {
				q.passTurn()
			}
		}()
		task()
	})
}

func (q *queue) passTurn() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if next := q.waiting.Front(); next != nil {
		q.start(q.waiting.Remove(next).(func()))
	} else {
		q.running--
	}
}

const (
	// handshakeTurn is how long a TLS handshake keeps the next from starting. That is enough
	// for its computing, and a peer that is slow to answer holds nobody up.
	handshakeTurn = time.Millisecond
	// slowGreeting is how long a peer may be waited for before a newcomer can take its place.
	slowGreeting = time.Second
)

var handshakeTurns = make(chan struct{}, runtime.GOMAXPROCS(0))

// greetings are the new connections whose peers are being waited for, longest first.
type greetings struct {
	mu      sync.Mutex
	waiting list.List
	// unwanted is set for good by dropAll.
	unwanted bool
}

// A greeting is one connection's place among them.
type greeting struct {
	all  *greetings
	conn net.Conn
	// since and place are guarded by the lock of all.
	since instant
	place *list.Element
}

func (gs *greetings) add(nc net.Conn) *greeting {
	g := &greeting{all: gs, conn: transport(nc)}
	g.enter()
	return g
}

func (g *greeting) enter() {
	g.all.mu.Lock()
	defer g.all.mu.Unlock()
	g.since, g.place = now(), g.all.waiting.PushBack(g)
	if g.all.unwanted {
		g.all.drop(g.place)
	}
}

func (g *greeting) leave() {
	g.all.mu.Lock()
	defer g.all.mu.Unlock()
	g.all.waiting.Remove(g.place)
}

// handshake waits for the peer's first bytes, then for a turn, and then shakes hands.
func (g *greeting) handshake(ctx context.Context, secure *tls.Conn) error {
	awaitInput(g.conn)
	g.leave()
	handshakeTurns <- struct{}{}
	endTurn := sync.OnceFunc(func() { <-handshakeTurns })
	defer endTurn()
	defer contain.After(handshakeTurn, endTurn).Stop()
	g.enter()
	return secure.HandshakeContext(ctx)
}

// dropSlowest reports whether there was a slow peer to drop.
func (gs *greetings) dropSlowest() bool {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	first := gs.waiting.Front()
	if first == nil || !first.Value.(*greeting).since.add(slowGreeting).passed() {
		return false
	}
	gs.drop(first)
	return true
}

func (gs *greetings) dropAll() {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	gs.unwanted = true
	for gs.waiting.Len() > 0 {
		gs.drop(gs.waiting.Front())
	}
}

// drop needs the lock.
func (gs *greetings) drop(place *list.Element) {
	g := gs.waiting.Remove(place).(*greeting)
	contain.Go(func() { _ = g.conn.Close() })
}
