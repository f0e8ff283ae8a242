package upstream

import (
	"errors"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"
)

// A stranger at a named address may be the cluster's successor, after a restore or
// a rebuild. It may as well be some etcd that was given a dead member's address.
// The proxy follows it only if no member of its own cluster answers anywhere, most
// of the named addresses lead to it, and either as many of its members have been
// seen as would be a quorum of the old cluster, or this has lasted for takeoverWait.
const (
	takeoverWait = 20 * time.Second
	// sightingLife outlasts the time between two dials of an address.
	sightingLife = 5 * time.Second
)

// A succession is which cluster the proxy serves, and which others it has met.
type succession struct {
	history *history
	// confirmed is whether the present config is known to mean that history. Until
	// then, the proxy follows the cluster that most addresses lead to.
	confirmed bool

	// sightings holds when each stranger was last met.
	sightings map[sighting]time.Time
	// outvotedSince is since when a stranger has had most of the named addresses.
	outvotedSince time.Time
}

// A sighting is a member of another cluster at an address.
type sighting struct {
	cluster, member uint64
	at              *address
}

// A rival is another cluster, and how much of it has been seen.
type rival struct {
	cluster uint64
	// named counts the named addresses that lead to it.
	named, members int
}

// chooseCluster needs u.mu.
func (u *Upstream) chooseCluster(now time.Time) {
	maps.DeleteFunc(u.sightings, func(_ sighting, at time.Time) bool { return now.Sub(at) > sightingLife })
	var strangers []*conn
	for _, c := range u.conns {
		if c.inPlay() && c.health != untried && errors.Is(c.verify(), errStranger) {
			strangers = append(strangers, c)
			if u.sightings == nil {
				u.sightings = map[sighting]time.Time{}
			}
			u.sightings[sighting{c.who.Cluster, c.who.Member, c.address}], c.address.strangerAt = now, now
		}
	}
	if slices.ContainsFunc(u.conns, u.upholds) {
		u.confirmed, u.outvotedSince = u.history.cluster != 0, time.Time{}
		if u.confirmed {
			return
		}
	}

	named := 0
	for _, a := range u.addresses {
		if a.named {
			named++
		}
	}
	best, tied := u.strongestRival()
	majority := 2*best.named > named
	track(&u.outvotedSince, majority, now)
	for _, c := range strangers {
		var follow bool
		switch {
		case c.address.named && c.who.Cluster != best.cluster:
		case u.confirmed:
			quorum := len(u.Members())/2 + 1
			follow = c.address.named && majority && u.triedAll() && (best.members >= quorum || now.Sub(u.outvotedSince) >= takeoverWait)
		case c.address.named:
			follow = majority || u.triedAll() && !tied
		default:
			// After a restart the endpoints may be gone, and remembered members left.
			follow = u.history.cluster == 0 && best.named == 0 && u.triedAll() && !c.who.foundedAlone()
		}
		if follow {
			u.follow(c)
			return
		}
	}
}

// upholds reports whether a connection shows that the cluster being served is still
// the one meant.
func (u *Upstream) upholds(c *conn) bool {
	// A member with no leader may be unable to prove itself, and is not written off for that.
	unproved := c.inPlay() && c.health > silent && errors.Is(c.verify(), errUncompared)
	if c.rank() == unusable && !unproved || !c.address.named && !u.confirmed {
		return false
	}
	for s := range u.sightings {
		if !c.address.named && s.at.named && s.cluster == c.who.Cluster && s.member == c.who.Member {
			return false // Two processes have one member's IDs, and the named one is meant.
		}
	}
	return true
}

// strongestRival returns the cluster that the most named addresses lead to, and
// whether as many lead to another.
func (u *Upstream) strongestRival() (best rival, tied bool) {
	addresses, members := map[uint64]map[*address]bool{}, map[uint64]map[uint64]bool{}
	for s := range u.sightings {
		if !s.at.named {
			continue
		}
		if addresses[s.cluster] == nil {
			addresses[s.cluster], members[s.cluster] = map[*address]bool{}, map[uint64]bool{}
		}
		addresses[s.cluster][s.at], members[s.cluster][s.member] = true, true
	}
	for cluster, at := range addresses {
		if len(at) > best.named {
			best, tied = rival{cluster, len(at), len(members[cluster])}, false
		} else if len(at) == best.named {
			tied = true
		}
	}
	return best, tied
}

// follow makes c's cluster the one that the proxy serves.
func (u *Upstream) follow(c *conn) {
	if u.history.cluster != 0 {
		u.log.Warn("the endpoints lead to another cluster, or to a restored one; following it", zap.Stringer("endpoint", c.endpoint))
		u.members.Store(nil)
		if len(u.cfg.Endpoints) > 0 {
			u.learn(nil)
		}
	}
	for _, other := range u.conns {
		// The new ones are given up too, as they may hold a token of the old history.
		other.giveUp(errUnneeded)
	}
	u.unlink()
	u.forgetToken()
	// An address that is remembered without an ID is only a guess.
	u.succession = succession{history: &history{cluster: c.who.Cluster}, confirmed: c.address.named || len(c.address.members) > 0}
	for _, a := range u.addresses {
		a.fault, a.strangerAt, a.nextDial = nil, time.Time{}, time.Time{}
		a.redial.Reset()
	}
}

// track keeps the time since which a condition has held, or zero.
func track(since *time.Time, holds bool, now time.Time) {
	if !holds {
		*since = time.Time{}
	} else if since.IsZero() {
		*since = now
	}
}

// lasted reports whether a tracked condition has held for d.
func lasted(since time.Time, d time.Duration, now time.Time) bool {
	return !since.IsZero() && now.Sub(since) >= d
}
