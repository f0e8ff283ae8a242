package upstream

import (
	"cmp"
	"context"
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

// An addressBook is where connections may be dialled.
type addressBook struct {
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
	// strangerAt is when it last led to another cluster.
	strangerAt time.Time
	// refusedAt is when it last refused the proxy's password. It needs no lock.
	refusedAt atomic.Pointer[time.Time]

	nextDial time.Time
	redial   wake.Backoff
}

// Suggest gives the members as they are known from elsewhere than the cluster's
// own list: from a discovery token, or from before a restart.
func (u *Upstream) Suggest(listing Listing) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.learn(listing)
}

// learn needs u.mu.
func (u *Upstream) learn(listing Listing) {
	if listing == nil {
		u.earliest = nil
	}
	for _, ids := range listing {
		for _, id := range ids {
			u.noteMember(id)
		}
	}
	if !listing.Equal(u.listing) {
		u.listing = listing
		u.listAddresses()
		u.steerNow.Ring()
	}
}

// listAddresses makes the addresses agree with the config and the listing. It needs
// u.mu.
func (u *Upstream) listAddresses() {
	wanted := map[Endpoint]expectation{}
	for url, ids := range u.listing {
		if e, err := ParseEndpoint(url, false); err == nil {
			if expected, ok := u.expect(e, append(wanted[e].members, ids...)); ok {
				wanted[e] = expected
			}
		}
	}
	for _, e := range u.cfg.Endpoints {
		wanted[e], _ = u.expect(e, nil)
	}
	if len(wanted) == 0 && len(u.listing) > 0 {
		u.log.Error("none of the members' client URLs can be used; with a tls block they must be https",
			zap.Strings("client_urls", slices.Sorted(maps.Keys(u.listing))))
	}

	old := u.addresses
	u.addresses = make(map[Endpoint]*address, len(wanted))
	for e, expected := range wanted {
		a := cmp.Or(old[e], &address{redial: wake.NewBackoff(minRedial, maxRedial)})
		a.expectation, u.addresses[e] = expected, a
	}
}

// Members is the member list as it was last read. It must not be changed.
func (u *Upstream) Members() []*pb.Member {
	if members := u.members.Load(); members != nil {
		return *members
	}
	return nil
}

// Resync has the member list read again soon, after a change to it.
func (u *Upstream) Resync() { u.syncNow.Ring() }

// syncMembers reads the member list until ctx ends. With MemberSync off the list is
// still read, for the status, but its URLs are not used.
func (u *Upstream) syncMembers(ctx context.Context) {
	for {
		link, err := u.Link(ctx)
		if err != nil {
			return
		}
		bound, unbind := link.Bind(ctx)
		next := probeInterval
		if list, err := readMembers(bound, link); err == nil {
			next = u.takeMembers(link, list)
		} else {
			u.log.Debug("cannot read the member list", zap.Error(err))
		}
		u.syncNow.Wait(bound, next)
		unbind()
		if ctx.Err() != nil {
			return
		}
	}
}

func readMembers(ctx context.Context, link *Link) ([]*pb.Member, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	resp, err := pb.NewClusterClient(link.Own()).MemberList(ctx, &pb.MemberListRequest{})
	return resp.GetMembers(), err
}

// takeMembers returns when to read the list again.
func (u *Upstream) takeMembers(from *Link, members []*pb.Member) (next time.Duration) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.link != from {
		return 0 // The list may be another cluster's by now.
	}
	for _, m := range members {
		u.noteMember(m.ID)
	}
	u.members.Store(&members)
	if u.cfg.MemberSync == 0 {
		return DefaultMemberSync
	}
	next, listing := u.cfg.MemberSync, Listing{}
	for _, m := range members {
		if len(m.ClientURLs) == 0 || m.IsLearner {
			// It is joining, and may be the only one left by the next sync.
			next = min(next, probeInterval)
		}
		listing.Add(m.ID, m.ClientURLs)
	}
	u.learn(listing)
	return next
}
