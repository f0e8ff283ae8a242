package upstream

import (
	"errors"
	"maps"
	"slices"
	"time"
)

const (
	takeoverWait = 20 * time.Second
	// foreignLife outlasts the time between two dials of an address.
	foreignLife = 5 * time.Second
)

// A clusterChoice is which cluster the proxy serves, and which others it has met.
//
// A foreign member at a named address may be of the cluster's successor, after a restore or
// a rebuild. It may as well be some etcd that was given a dead member's address.
// The proxy follows it only if no member of its own cluster answers anywhere, most
// of the named addresses lead to it, and either as many of its members have been
// seen as would be a quorum of the old cluster, or this has lasted for takeoverWait.
type clusterChoice struct {
	history *history
	// confirmed is whether the present config is known to mean that history. Until
	// then, the proxy follows the cluster that most addresses lead to.
	confirmed bool

	// foreign holds when each was last met.
	foreign map[foreignMember]time.Time
	// outvotedSince is since when another cluster has had most of the named addresses.
	outvotedSince time.Time
}

// A foreignMember is a member of another cluster, or of another history, at an address.
type foreignMember struct {
	cluster, member uint64
	at              *address
}

// A candidate is another cluster, and how much of it has been seen.
type candidate struct {
	cluster uint64
	// named counts the named addresses that lead to it.
	named, members int
}

func newClusterChoice(id uint64, confirmed bool) clusterChoice {
	return clusterChoice{history: &history{cluster: id}, confirmed: confirmed, foreign: map[foreignMember]time.Time{}}
}

// successor returns a connection to the cluster that is to be followed, or nil to stay. triedAll is
// whether every address has been tried since the trouble began.
func (cc *clusterChoice) successor(conns []*conn, book *addressBook, triedAll bool, now time.Time) *conn {
	maps.DeleteFunc(cc.foreign, func(_ foreignMember, at time.Time) bool { return now.Sub(at) > foreignLife })
	var met []*conn
	for _, c := range conns {
		if c.inPlay() && c.health != untried && errors.Is(c.verify(), errForeign) {
			met = append(met, c)
			cc.foreign[foreignMember{c.who.Cluster, c.who.Member, c.address}], c.address.foreignAt = now, now
		}
	}
	if slices.ContainsFunc(conns, cc.upholds) {
		cc.confirmed, cc.outvotedSince = cc.history.cluster != 0, time.Time{}
		if cc.confirmed {
			return nil
		}
	}

	named := 0
	for _, a := range book.addresses {
		if a.named {
			named++
		}
	}
	best, tied := cc.bestCandidate()
	majority := 2*best.named > named
	track(&cc.outvotedSince, majority, now)
	for _, c := range met {
		var follow bool
		switch {
		case c.address.named && c.who.Cluster != best.cluster:
		case cc.confirmed:
			quorum := len(book.Members())/2 + 1
			follow = c.address.named && majority && triedAll && (best.members >= quorum || now.Sub(cc.outvotedSince) >= takeoverWait)
		case c.address.named:
			follow = majority || triedAll && !tied
		default:
			// After a restart the endpoints may be gone, and remembered members left.
			follow = cc.history.cluster == 0 && best.named == 0 && triedAll && !c.who.foundedAlone()
		}
		if follow {
			return c
		}
	}
	return nil
}

// upholds reports whether a connection shows that the cluster being served is still
// the one meant.
func (cc *clusterChoice) upholds(c *conn) bool {
	// A member with no leader may be unable to prove itself, and is not written off for that.
	unproved := c.inPlay() && c.health > silent && errors.Is(c.verify(), errUncompared)
	if c.rank() == unusable && !unproved || !c.address.named && !cc.confirmed {
		return false
	}
	for s := range cc.foreign {
		if !c.address.named && s.at.named && s.cluster == c.who.Cluster && s.member == c.who.Member {
			return false // Two processes have one member's IDs, and the named one is meant.
		}
	}
	return true
}

// bestCandidate returns the cluster that the most named addresses lead to, and
// whether as many lead to another.
func (cc *clusterChoice) bestCandidate() (best candidate, tied bool) {
	addresses, members := map[uint64]map[*address]bool{}, map[uint64]map[uint64]bool{}
	for s := range cc.foreign {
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
			best, tied = candidate{cluster, len(at), len(members[cluster])}, false
		} else if len(at) == best.named {
			tied = true
		}
	}
	return best, tied
}
