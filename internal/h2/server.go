package h2

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A Server is the HTTP/2 connections of one address. It lasts as long as it has a
// Listener, and requests go to the newest one that is in effect. So a new configuration
// takes over the connections by listening before the old one stops. When the last Listener
// closes, the connections are told to go away, and end with their requests.
type Server struct {
	// poller is nil where there is none.
	poller    *poller
	greetings greetings
	newest    atomic.Pointer[Listener]
	finished  chan struct{}

	// mu guards the rest.
	mu        sync.Mutex
	listeners []*Listener
	conns     map[uint64]*conn
	// arriving counts the connections that are being greeted.
	arriving int
	// draining is set for good when the last Listener closes.
	draining bool
}

func newServer() *Server {
	s := &Server{conns: map[uint64]*conn{}, finished: make(chan struct{})}
	s.poller = startPoller(s.wake)
	return s
}

// Finished is closed when the Server has no Listener and no connection left.
func (s *Server) Finished() <-chan struct{} { return s.finished }

// Listening reports whether the Server has a Listener.
func (s *Server) Listening() bool { return s.newest.Load() != nil }

// Hurry closes, from now on, the connections that have had a detached stream and leave
// their socket unread for patience. It is for a process that is about to exit.
func (s *Server) Hurry(patience time.Duration) {
	for _, c := range s.snapshot() {
		c.hurry(patience)
	}
}

// join reports whether the Server could still take a Listener.
func (s *Server) join(l *Listener) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining {
		return false
	}
	l.server = s
	s.listeners = append(s.listeners, l)
	s.newest.Store(l)
	return true
}

func (s *Server) leave(l *Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.listeners = slices.DeleteFunc(s.listeners, func(other *Listener) bool { return other == l })
	if n := len(s.listeners); n > 0 {
		s.newest.Store(s.listeners[n-1])
		return
	}
	s.newest.Store(nil)
	s.draining = true
	s.finishIfEmpty()
	contain.Go(func() {
		s.greetings.dropAll()
		for _, c := range s.snapshot() {
			// Each starts a writer, and a million must not do so at once.
			readerGate.start(c.drain)
		}
	})
}

// home returns the Listener that serves the connections, once it is accepting, or nil if there is none.
func (s *Server) home() *Listener {
	for {
		l := s.newest.Load()
		if l == nil {
			return nil
		}
		if !l.config.InEffect() {
			l = cmp.Or(s.newestInEffect(), l)
		}
		<-l.settled
		if l.http != nil {
			return l
		}
	}
}

func (s *Server) newestInEffect() *Listener {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, l := range slices.Backward(s.listeners) {
		if l.config.InEffect() {
			return l
		}
	}
	return nil
}

func (s *Server) snapshot() []*conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.conns))
}

// arrive counts a connection that is to be greeted, until arrived, if there is room.
func (s *Server) arrive(limits Limits) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.draining:
		return false
	case s.arriving >= limits.Handshakes:
		totals.dropped[TooManyHandshakes].Add(1)
		if !s.greetings.dropSlowest() {
			return false
		}
	}
	s.arriving++
	return true
}

func (s *Server) arrived() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.arriving--
	s.finishIfEmpty()
}

// add must come between arrive and arrived. It reports whether there was room, and whether the
// Server is draining.
func (s *Server) add(c *conn, limit int) (added, draining bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.conns) >= limit {
		totals.dropped[TooManyConnections].Add(1)
		return false, s.draining
	}
	s.conns[c.id] = c
	totals.connections.Add(1)
	return true, s.draining
}

func (s *Server) remove(c *conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.conns, c.id)
	totals.connections.Add(-1)
	s.finishIfEmpty()
}

// finishIfEmpty needs the lock.
func (s *Server) finishIfEmpty() {
	if s.draining && s.arriving == 0 && len(s.conns) == 0 {
		s.poller.stop()
		close(s.finished)
	}
}

// wake starts a reader for a parked connection that has input.
func (s *Server) wake(id uint64) {
	s.mu.Lock()
	c := s.conns[id]
	s.mu.Unlock()
	if c != nil && c.parked.Swap(false) {
		readerGate.start(c.read)
	}
}
