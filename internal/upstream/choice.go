package upstream

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
)

const (
	// replaceWait is how long a connection that was closed in good order may take to be
	// replaced at its address, before that counts as trouble.
	replaceWait = 500 * time.Millisecond
	// searchWait is how long a healthy member is looked for, before another will do.
	searchWait = time.Second
	// A new connection that has not answered in dialPatience is left to try, and
	// another is dialled: a balancer may pick a better member for that one. An address
	// has at most maxTrials of them, each for at most trialLife or until its login ends.
	dialPatience = time.Second
	maxTrials    = 8
	trialLife    = 15 * time.Second
)

// choice decides which member is used, and what is dialled.
//
// The primary is the connection by which the cluster is judged, and is in the pool of the proxy's own
// calls. It has always proved that it leads to cluster.history, and gives way only to a better one.
// link is for the primary's address, and is nil exactly when the primary is.
type choice struct {
	mu     *stateLock
	log    *logQueue
	book   *addressBook
	conns  *connections
	logins *logins
	// id is this proxy's value for ViaKey.
	id string
	// origin needs no lock.
	origin atomic.Pointer[Origin]

	cluster clusterChoice
	primary *conn
	link    *Link
	// servedAt is when the primary's last probe was answered.
	servedAt time.Time
	// troubleSince is since when there has been no healthy primary.
	troubleSince time.Time
	// prefix is that of the keys which the proxy's own credential has to read.
	prefix string
}

func newChoice(book *addressBook, conns *connections, l *logins) *choice {
	ch := &choice{mu: conns.mu, log: conns.log, book: book, conns: conns, logins: l, id: rand.Text(), cluster: newClusterChoice(0, false)}
	ch.origin.Store(&Origin{})
	ch.forgetTokens()
	return ch
}

// configure starts again with new connections.
func (ch *choice) configure(cfg Config) {
	if moved := ch.book.configure(cfg); moved {
		ch.cluster.confirmed = false
	}
	clear(ch.cluster.foreign)
	ch.conns.retireAll()
	ch.unlink()
	ch.forgetTokens()
	ch.troubleSince = time.Time{}
}

// forgetTokens is for when the cluster may have been restored.
func (ch *choice) forgetTokens() { ch.logins.reset(ch.book.cfg.Username, ch.book.cfg.Password) }

// decide deals with the connections that there are, and returns how many more the pools need.
func (ch *choice) decide(now time.Time) (needed int) {
	track(&ch.troubleSince, ch.primary.rank() != healthy, now)
	ch.noteTrials(now)
	if c := ch.cluster.successor(ch.conns.shared, ch.book, ch.triedAll(), now); c != nil {
		ch.follow(c)
	}
	ch.choosePrimary(now)
	needed = ch.conns.fillPools(ch.primary, now)
	ch.conns.closeUseless(ch.primary, now)
	return needed
}

// noteTrials keeps with each address what its new connections have found.
func (ch *choice) noteTrials(now time.Time) {
	for _, c := range ch.conns.shared {
		switch {
		case ch.book.addresses[c.endpoint] != c.address:
			c.retire()
		case c.pool != nil:
		case c.ctx.Err() != nil:
			c.trouble = context.Cause(c.ctx)
			fallthrough
		case c.health != untried || c.spent:
			c.address.triedAt, c.address.fault = now, nil
			if c.rank() != healthy {
				c.address.fault = c.describe()
			}
		}
	}
}

// triedAll reports whether every address has been tried since the trouble began.
func (ch *choice) triedAll() bool {
	for _, a := range ch.book.addresses {
		if a.triedAt.Before(ch.troubleSince) {
			return false
		}
	}
	return true
}

// searched reports whether a healthy member would have been found by now.
func (ch *choice) searched(now time.Time) bool {
	return ch.triedAll() || lasted(ch.troubleSince, searchWait, now)
}

// follow makes c's cluster the one that the proxy serves.
func (ch *choice) follow(c *conn) {
	if ch.cluster.history.cluster != 0 {
		ch.log.add(zap.WarnLevel, "the endpoints lead to another cluster, or to a restored one; following it", zap.Stringer("endpoint", c.endpoint))
		ch.book.members.Store(nil)
		if len(ch.book.cfg.Endpoints) > 0 {
			ch.book.learn(nil)
		}
	}
	for _, other := range ch.conns.shared {
		// The new ones are given up too, as they may hold a token of the old history.
		other.giveUp(errUnneeded)
	}
	ch.unlink()
	ch.forgetTokens()
	// An address that is remembered without an ID is only a guess.
	ch.cluster = newClusterChoice(c.who.Cluster, c.address.named || len(c.address.members) > 0)
	for _, a := range ch.book.addresses {
		a.fault, a.foreignAt, a.nextDial = nil, time.Time{}, time.Time{}
		a.redial.Reset()
	}
}

// choosePrimary moves to a better member, if a new connection has found one.
func (ch *choice) choosePrimary(now time.Time) {
	best := ch.primary
	for _, c := range ch.conns.shared {
		if c.pool == nil && ch.better(c, best, now) {
			best = c
		}
	}
	old := ch.primary
	if best == old {
		if old != nil && !old.inPlay() && lasted(ch.troubleSince, replaceWait, now) {
			ch.unlink()
			ch.forgetTokens()
		}
		return
	}

	// A peer may close a connection at any time, as nginx does after 1,000 calls. Its
	// streams go on, so that is no reason to start them again.
	stays := ch.link != nil && old.spent && old.address == best.address
	for _, c := range ch.conns.shared {
		if c.pool != nil && (c.address != best.address || c.pool == &ch.conns.pools[ownCalls] && !stays) {
			c.retire()
		}
	}
	if !stays {
		ch.unlink()
		ch.link = &Link{choice: ch, endpoint: best.endpoint, history: ch.cluster.history, user: ch.book.cfg.Username}
		ch.link.ctx, ch.link.end = context.WithCancel(context.Background())
		ch.log.add(zap.InfoLevel, "using a member", zap.Stringer("endpoint", best.endpoint))
	}
	ch.primary = best
	ch.conns.assign(best, ownCalls)
	if best.who.Cluster != 0 {
		ch.origin.Store(new(best.who))
	}
	if best.endpoint.TLS && !ch.book.usedTLS {
		ch.book.usedTLS = true
		ch.book.listAddresses()
	}
	track(&ch.troubleSince, best.health != healthy, now)
}

// better reports whether c should be the primary in place of other, which may be nil.
func (ch *choice) better(c, other *conn, now time.Time) bool {
	switch rank := c.rank(); {
	case rank == unusable, rank == refusing && !c.address.named, rank < healthy && !ch.searched(now):
		return false
	case other.rank() == unusable:
		return true
	case other == ch.primary && other.health < healthy && c.address == other.address && c.who.Member == other.who.Member:
		return false // The primary's next probe will say the same, or it is merely busy.
	default:
		return rank > other.rank() || rank == healthy && c.address.named && !other.address.named
	}
}

// dialForNeeds dials the primary's address for the pools, and others in search of a
// better member. It needs the lock, and the connections end with ctx.
func (ch *choice) dialForNeeds(ctx context.Context, needed int, now time.Time) {
	for _, a := range ch.book.addresses {
		current := ch.link != nil && ch.link.endpoint == a.endpoint
		want, window := 0, int32(wideWindow)
		switch {
		case ch.primary.rank() == healthy && current:
			want = needed
			// Beside a healthy primary, new connections are for clients' calls.
			if ch.conns.pools[maintenanceCalls].queue.Len() == 0 {
				window = narrowWindow
			}
		case ch.primary.rank() == healthy && a.named && !ch.primary.address.named:
			want = 1
		case ch.primary.rank() == healthy:
		case current:
			want = 1 + needed
		case ch.link == nil || !ch.primary.spent || ch.primary.address.fault != nil:
			want = 1
		}
		trials := 0
		for _, c := range ch.conns.shared {
			if c.address == a && c.pool == nil {
				trials++
				if now.Sub(c.dialedAt) < dialPatience {
					want--
				}
			}
		}
		for ; want > 0 && trials < maxTrials && !now.Before(a.nextDial); want, trials = want-1, trials+1 {
			ch.dial(ctx, a, window)
		}
	}
	ch.conns.fillCertified(ch.primary, func(id Identity) (*conn, error) {
		return ch.open(ctx, ch.primary.address, id, ch.logins.own.Load(), narrowWindow)
	}, now)
}

// dial needs the lock.
func (ch *choice) dial(ctx context.Context, a *address, window int32) {
	c, err := ch.open(ctx, a, Identity{}, ch.logins.own.Load(), window)
	if err != nil {
		a.fault, a.triedAt, a.nextDial = err, time.Now(), time.Now().Add(a.redial.Next())
		return
	}
	ch.conns.shared = append(ch.conns.shared, c)
	ch.conns.probing.Go(c.run)
}

// currentPrimary takes the lock.
func (ch *choice) currentPrimary() (*conn, rank) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.primary, ch.primary.rank()
}

// hasMember takes the lock.
func (ch *choice) hasMember() bool {
	_, rank := ch.currentPrimary()
	return rank != unusable
}

// Recheck has the current member probed now.
func (ch *choice) Recheck() {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.primary != nil {
		ch.primary.probeNow.Ring()
	}
}

// ServedSince reports whether the current member has made a linearizable read for
// the proxy since t.
func (ch *choice) ServedSince(t time.Time) bool {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.servedAt.After(t)
}

// Confine says that the proxy's own credential need read only the keys under a prefix.
func (ch *choice) Confine(prefix string) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	ch.prefix = prefix
}

// confinedTo takes the lock.
func (ch *choice) confinedTo() string {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return ch.prefix
}

// Looped reports whether a request with these ViaKey values came from here.
func (ch *choice) Looped(via []string) bool { return slices.Contains(via, ch.id) }

// An Origin is the part of a response header that says who answered.
type Origin struct {
	Cluster, Member, Term uint64
}

// Origin describes the current member, at the highest term seen.
func (ch *choice) Origin() Origin { return *ch.origin.Load() }

// ObserveTerm takes note of a reply's raft term.
func (ch *choice) ObserveTerm(cluster, term uint64) {
	for {
		old := ch.origin.Load()
		if cluster != old.Cluster || term <= old.Term || ch.origin.CompareAndSwap(old, &Origin{cluster, old.Member, term}) {
			return
		}
	}
}

// page is get at the address in use, for a request that has passed the proxies in via.
func (ch *choice) page(ctx context.Context, path string, via []string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, failoverWait)
	defer cancel()
	c, err := ch.conns.acquire(ctx, poolKey{class: ownCalls})
	if err != nil {
		return nil, err
	}
	c.release()
	// The page comes over a connection of its own, which cannot prove itself.
	var shared bool
	c.mu.with(func() { shared = time.Since(c.address.foreignAt) < takeoverWait })
	if shared {
		return nil, fmt.Errorf("%s also leads to another cluster", c.endpoint)
	}
	return c.get(ctx, path, append(slices.Clip(via), ch.id))
}
