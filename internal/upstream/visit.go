package upstream

import (
	"context"
	"errors"
	"fmt"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// A Visit is a connection to one chosen member, apart from those that carry calls.
type Visit struct{ conn *conn }

// Visit connects to m, if that proves itself and has a quorum behind it.
func (u *Upstream) Visit(ctx context.Context, m *pb.Member) (*Visit, error) {
	failure := errors.New("the member has no address that the proxy may use")
	for _, url := range m.GetClientURLs() {
		c := u.openVisit(url, m, true)
		if c == nil {
			continue
		}
		if failure = c.examineOnce(ctx); failure == nil {
			c.locked(func() {
				if failure = c.verify(); failure == nil && c.who.Member != m.ID {
					failure = fmt.Errorf("member %x answers there", c.who.Member)
				}
			})
		}
		v := &Visit{c}
		if failure == nil {
			return v, nil
		}
		v.Close()
		failure = fmt.Errorf("%s: %w", c.endpoint, failure)
	}
	return nil, failure
}

// Own makes calls with the proxy's own credential. They require a leader.
func (v *Visit) Own() grpc.ClientConnInterface { return v.conn.own }

// Close ends the visit.
func (v *Visit) Close() {
	v.conn.giveUp(errUnneeded)
	_ = v.conn.client.Close()
}

// Serves reports whether m may be alive: whether a member of this cluster answers at
// one of its addresses, with a quorum behind it. It sends no password.
func (u *Upstream) Serves(ctx context.Context, m *pb.Member) bool {
	for _, url := range m.GetClientURLs() {
		if c := u.openVisit(url, m, false); c != nil {
			err := c.examineOnce(ctx)
			(&Visit{c}).Close()
			if err == nil && (c.who.Cluster == 0 || c.who.Cluster == u.Origin().Cluster) {
				return true
			}
		}
	}
	return false
}

// openVisit returns nil if the URL is of no use.
func (u *Upstream) openVisit(url string, m *pb.Member, withPassword bool) *conn {
	e, err := ParseEndpoint(url, false)
	if err != nil {
		return nil
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	expected, usable := u.expect(e, []uint64{m.ID})
	session := new(login)
	if withPassword && u.cfg.Username != "" {
		if !usable {
			return nil
		}
		session.user, session.password = u.cfg.Username, u.cfg.Password
	}
	c, _ := u.open(context.Background(), &address{expectation: expected}, u.cfg.TLS, session, wideWindow)
	return c
}

// examineOnce makes one probe, which must not be late.
func (c *conn) examineOnce(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, lateTicks*tick)
	defer cancel()
	return c.probe(ctx)
}
