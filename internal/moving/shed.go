package moving

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A proxy that has lost etcd cannot tell whether the others have too. If they have not, its clients
// should go to them, and before their leases end. If they have, each move is a handshake in vain. So a
// client is let go only when staying would harm it, and ever more seldom as the loss goes on: a
// connection that was made during the loss stays until that has lasted three times as long.

const (
	// balancerGrace is the time that a balancer has to find the proxy not ready.
	balancerGrace = time.Second
	// minAge is how long any new connection stays.
	minAge = 2 * time.Second
	// shedInterval is between looks at the connections.
	shedInterval = 250 * time.Millisecond
)

// A Handler stands for one of the plugin's, and for those that replace it.
type Handler struct {
	_ byte // Values of no size may share their address.
}

// A renewer is the consumer of a keep-alive stream.
type renewer interface {
	// Overdue reports whether a lease has waited so long for its renewal that it may be lost.
	Overdue() bool
}

// mayLeave reports whether a connection is to be let go, after etcd has been lost for so long.
func (c *Connection) mayLeave(lostFor time.Duration) bool {
	return lostFor >= balancerGrace && time.Since(c.openedAt) >= max(minAge, lostFor*2/3)
}

// Failed is for a connection on which a call has failed. c may be nil.
func (c *Connection) Failed(lostFor time.Duration) {
	if c != nil && c.mayLeave(lostFor) {
		c.GoAway()
	}
}

// Shed ends the handler's streams while etcd is lost, until ctx ends: those of leases that are in
// danger, and all others once the loss has lasted for patience.
func (h *Handler) Shed(ctx context.Context, patience time.Duration, lostFor func() time.Duration) {
	inDanger := func(s heldStream) bool {
		leases, renews := s.Consumer().(renewer)
		return s.handler == h && renews && lostFor() > 0 && leases.Overdue()
	}
	stranded := func(s heldStream) bool { return s.handler == h && lostFor() >= patience }
	for wake.Sleep(ctx, shedInterval) {
		if lostFor() < balancerGrace {
			continue
		}
		for c := range All() {
			// Leases fall due one by one, and cannot wait. A client with several endpoints may open its
			// stream again elsewhere, even if the connection stays.
			for _, stream := range c.held() {
				if inDanger(stream) {
					c.Failed(lostFor())
					stream.Abort(errMoved)
				}
			}
			// Patience ends for all other streams at once.
			if c.mayLeave(lostFor()) && slices.ContainsFunc(c.held(), stranded) {
				c.endWithin(max(shedInterval, patience/5), stranded)
			}
		}
	}
}

// endWithin is Move at a random moment, for those of the streams that are still such by then.
func (c *Connection) endWithin(spread time.Duration, which func(heldStream) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.due {
		return
	}
	c.due = true
	contain.After(rand.N(spread), func() {
		for _, stream := range c.held() {
			if which(stream) {
				c.GoAway()
				stream.Abort(errMoved)
			}
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.due = false
	})
}
