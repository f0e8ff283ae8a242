package lease

import (
	"iter"
	"sync"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// maxCensus bounds the memory spent on showing leases.
const maxCensus = 1 << 21

// A census lists the leases that were granted or renewed here within their TTL.
type census struct {
	mu     sync.Mutex
	leases map[int64]use
}

// A use is a lease's last grant or renewal.
type use struct {
	client account.Name
	// until is in Unix seconds.
	until int64
}

// note takes a TTL of 0 for a lease that has ended.
func (c *census) note(id, ttl int64, client account.Name) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch _, listed := c.leases[id]; {
	case ttl <= 0:
		delete(c.leases, id)
	case listed || len(c.leases) < maxCensus:
		if c.leases == nil {
			c.leases = map[int64]use{}
		}
		c.leases[id] = use{client, time.Now().Unix() + ttl}
	}
}

// A Holding is a lease, and the client that was last granted it or renewed it here.
type Holding struct {
	ID     int64
	Client account.Name
	// TTL is the seconds that it has left since then.
	TTL int64
}

// Holdings yields the leases that were granted or renewed here within their TTL, in no order, and
// forgets the others.
func (s *Service) Holdings() iter.Seq[Holding] {
	c, now := &s.census, time.Now().Unix()
	return wake.Walk(&c.mu, &c.leases, func(id int64, u use) (Holding, bool) {
		if u.until < now {
			delete(c.leases, id)
		}
		return Holding{id, u.client, u.until - now}, u.until >= now
	})
}

// InUse reports whether a lease is among the Holdings.
func (s *Service) InUse(id int64) bool {
	s.census.mu.Lock()
	defer s.census.mu.Unlock()
	return s.census.leases[id].until >= time.Now().Unix()
}

func (s *Service) countHoldings() (n int64) {
	for range s.Holdings() {
		n++
	}
	return n
}
