package upstream

import (
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
)

// A member is the connections to one endpoint. The proxy's own traffic and its
// callers' are kept apart, so that a large reply never delays the feed, and so
// that the proxy's credential is never on a connection with a caller's request.
type member struct {
	target
	// learned is whether only the member list, and not the config, names it.
	learned bool

	own     *ownConn
	callers *grpc.ClientConn

	mu sync.Mutex
	// Invariant: the connections are closed once retired is set and calls is 0.
	calls   int
	retired bool
}

func newMember(e Endpoint, cfg Config, id string) (*member, error) {
	m, named := &member{target: target{e, cfg.TLS}}, new(atomic.Bool)
	own, err := m.connect(named, grpc.WithPerRPCCredentials(viaStamp{id: id}))
	if err != nil {
		return nil, err
	}
	if m.callers, err = m.connect(named, grpc.WithPerRPCCredentials(viaStamp{id: id, named: named})); err != nil {
		_ = own.Close()
		return nil, err
	}
	m.own = &ownConn{conn: own, user: cfg.Username, password: cfg.Password}
	return m, nil
}

// acquire keeps the connections open until release, unless they are closing.
func (m *member) acquire() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.retired {
		m.calls++
	}
	return !m.retired
}

func (m *member) release() { m.settle(func() { m.calls-- }) }

// retire lets calls in progress finish, such as a Lock that is still waiting.
func (m *member) retire() { m.settle(func() { m.retired = true }) }

func (m *member) settle(change func()) {
	m.mu.Lock()
	change()
	unused := m.retired && m.calls == 0
	m.mu.Unlock()
	if unused {
		m.close()
	}
}

func (m *member) close() {
	_ = m.own.conn.Close()
	_ = m.callers.Close()
}
