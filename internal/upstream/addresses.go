package upstream

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// DefaultMemberSync is the usual value of Config.MemberSync.
const DefaultMemberSync = 30 * time.Second

const (
	minRedial = 50 * time.Millisecond
	maxRedial = 500 * time.Millisecond
)

// A Listing is the client URLs that members advertise, each with the IDs of the
// members that do. A URL has no ID if it is not known whose it is.
type Listing map[string][]uint64

// Add lists a member.
func (l Listing) Add(id uint64, clientURLs []string) {
	for _, url := range clientURLs {
		l[url] = append(l[url], id)
	}
}

// Equal reports whether two listings say the same.
func (l Listing) Equal(other Listing) bool { return maps.EqualFunc(l, other, slices.Equal) }

// An addressBook is where connections may be dialled, and who is expected to answer there.
//
// addresses always follows from cfg and listing. A listing may add to the endpoints that the operator
// named, but never replaces one, and never leads off TLS.
type addressBook struct {
	mu  *stateLock
	log *logQueue
	// members is nil until the member list has been read. It needs no lock.
	members atomic.Pointer[[]*pb.Member]

	cfg Config
	// listing is the newest from the member list or from Suggest.
	listing   Listing
	addresses map[Endpoint]*address
	// earliest has the member IDs that were known by the first member list.
	earliest []uint64
	// usedTLS is whether the cluster has been reached over TLS.
	usedTLS bool
}

// An address is an endpoint, and what is expected and known of it.
type address struct {
	expectation

	// fault is why its last connection was of no use, or nil. That was found at
	// triedAt.
	fault   error
	triedAt time.Time
	// foreignAt is when it last led to another cluster.
	foreignAt time.Time
	// refusedAt is when it last refused the proxy's password. It needs no lock.
	refusedAt atomic.Pointer[time.Time]

	nextDial time.Time
	redial   wake.Backoff
}

// configure reports whether cfg may mean another cluster. The given endpoints may be long gone, so
// what was learned from them lasts for as long as they are given.
func (b *addressBook) configure(cfg Config) (moved bool) {
	moved = !slices.Equal(b.cfg.Endpoints, cfg.Endpoints) || b.cfg.TokenKey != cfg.TokenKey
	if moved {
		b.listing, b.earliest, b.usedTLS = nil, nil, false
		b.members.Store(nil)
	}
	b.cfg, b.addresses = cfg, nil
	b.listAddresses()
	return moved
}

// Suggest gives the members as they are known from elsewhere than the cluster's
// own list: from a discovery token, or from before a restart.
func (b *addressBook) Suggest(listing Listing) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.learn(listing)
}

func (b *addressBook) learn(listing Listing) {
	if listing == nil {
		b.earliest = nil
	}
	for _, ids := range listing {
		for _, id := range ids {
			b.noteMember(id)
		}
	}
	if !listing.Equal(b.listing) {
		b.listing = listing
		b.listAddresses()
		b.mu.changed.Ring()
	}
}

// listAddresses makes the addresses agree with the config and the listing.
func (b *addressBook) listAddresses() {
	wanted := map[Endpoint]expectation{}
	for url, ids := range b.listing {
		if e, err := ParseEndpoint(url, false); err == nil {
			if expected, ok := b.expect(e, append(wanted[e].members, ids...)); ok {
				wanted[e] = expected
			}
		}
	}
	for _, e := range b.cfg.Endpoints {
		wanted[e], _ = b.expect(e, nil)
	}
	if len(wanted) == 0 && len(b.listing) > 0 {
		b.log.add(zap.ErrorLevel, "none of the members' client URLs can be used; with a tls block they must be https",
			zap.Strings("client_urls", slices.Sorted(maps.Keys(b.listing))))
	}

	old := b.addresses
	b.addresses = make(map[Endpoint]*address, len(wanted))
	for e, expected := range wanted {
		a := cmp.Or(old[e], &address{redial: wake.NewBackoff(minRedial, maxRedial)})
		a.expectation, b.addresses[e] = expected, a
	}
}

// expect describes an endpoint that is listed for some members, and reports whether
// it may be used at all.
func (b *addressBook) expect(e Endpoint, members []uint64) (_ expectation, usable bool) {
	if slices.Contains(b.cfg.Endpoints, e) {
		return expectation{endpoint: e, named: true}, true
	}
	byToken := len(b.cfg.Endpoints) == 0
	// A member list must not be able to move passwords and tokens off TLS.
	needsTLS := b.usedTLS || byToken && b.cfg.TLS != TLS{} ||
		slices.ContainsFunc(b.cfg.Endpoints, func(given Endpoint) bool { return given.TLS })
	return expectation{e, byToken, members}, (byToken || b.cfg.MemberSync != 0) && (e.TLS || !needsTLS)
}

// advertised returns m's own addresses, or only those that may be used. It takes the lock.
func (b *addressBook) advertised(m *pb.Member, onlyUsable bool) (ways []expectation) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range endpointsOf(m) {
		if way, usable := b.expect(e, []uint64{m.ID}); usable || !onlyUsable {
			ways = append(ways, way)
		}
	}
	return ways
}

// waysTo returns m's own addresses that may be used, and then the endpoints that are not known to
// be another member's. It takes the lock.
func (b *addressBook) waysTo(m *pb.Member) []expectation {
	ways, listed := b.advertised(m, true), endpointsOf(append([]*pb.Member{m}, b.Members()...)...)
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range b.cfg.Endpoints {
		if !slices.Contains(listed, e) {
			ways = append(ways, expectation{endpoint: e, named: true})
		}
	}
	return ways
}

// endpointsOf returns the client URLs that can be parsed, each once.
func endpointsOf(members ...*pb.Member) (endpoints []Endpoint) {
	for _, m := range members {
		for _, url := range m.GetClientURLs() {
			if e, err := ParseEndpoint(url, false); err == nil && !slices.Contains(endpoints, e) {
				endpoints = append(endpoints, e)
			}
		}
	}
	return endpoints
}

// Members is the member list as it was last read. It must not be changed.
func (b *addressBook) Members() []*pb.Member {
	if members := b.members.Load(); members != nil {
		return *members
	}
	return nil
}

// takeMembers returns when to read the list again.
func (b *addressBook) takeMembers(members []*pb.Member) (next time.Duration) {
	for _, m := range members {
		b.noteMember(m.ID)
	}
	b.members.Store(&members)
	if b.cfg.MemberSync == 0 {
		return DefaultMemberSync
	}
	next, listing := b.cfg.MemberSync, Listing{}
	for _, m := range members {
		if len(m.ClientURLs) == 0 || m.IsLearner {
			// It is joining, and may be the only one left by the next sync.
			next = min(next, probeInterval)
		}
		listing.Add(m.ID, m.ClientURLs)
	}
	b.learn(listing)
	return next
}
