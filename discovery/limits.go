package discovery

import (
	"fmt"
	"hash/maphash"
	"net/netip"
	"sync"

	"golang.org/x/time/rate"
)

const (
	// Clients share this many allowances, by a keyed hash of their address. So
	// no number of addresses can grow the table, or choose whom to crowd out.
	allowances = 1 << 16

	maxWaitersPerClient = 500
	maxWaiters          = 20_000
)

// limits says what each client may still ask for.
type limits struct {
	requestsPerMinute, tokensPerMinute int
	seed                               maphash.Seed

	mu      sync.Mutex
	clients map[uint64]*allowance
	waiters int
}

type allowance struct {
	limits           *limits
	requests, tokens *rate.Limiter
	// waiters is guarded by the lock of limits.
	waiters int
}

func perMinute(n int) *rate.Limiter { return rate.NewLimiter(rate.Limit(n)/60, n) }

// of returns an address's allowance. An IPv6 client has a whole /64 to itself.
func (l *limits) of(client netip.Addr) *allowance {
	if client = client.Unmap(); client.Is6() {
		client = netip.PrefixFrom(client, 64).Masked().Addr()
	}
	slot := maphash.Comparable(l.seed, client.As16()) % allowances
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.clients[slot] == nil {
		l.clients[slot] = &allowance{limits: l, requests: perMinute(l.requestsPerMinute), tokens: perMinute(l.tokensPerMinute)}
	}
	return l.clients[slot]
}

func (a *allowance) request() error { return take(a.requests, "max_requests_per_minute") }
func (a *allowance) mint() error    { return take(a.tokens, "max_tokens_per_minute") }

func take(from *rate.Limiter, option string) error {
	if !from.Allow() {
		return fmt.Errorf("%w: more than %s (%d) from this address", errLimit, option, from.Burst())
	}
	return nil
}

// wait counts something that is held open, until done.
func (a *allowance) wait() (done func(), err error) {
	l := a.limits
	l.mu.Lock()
	defer l.mu.Unlock()
	if a.waiters >= maxWaitersPerClient || l.waiters >= maxWaiters {
		return nil, fmt.Errorf("%w: at most %d requests may wait from one address, and %d in all", errLimit, maxWaitersPerClient, maxWaiters)
	}
	a.waiters++
	l.waiters++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		a.waiters--
		l.waiters--
	}, nil
}
