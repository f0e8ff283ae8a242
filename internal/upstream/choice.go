package upstream

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"
)

const (
	// outdoneWait is how long calls stay on an unhealthy connection while another
	// member serves. After an election, members learn of the leader one by one.
	outdoneWait = 2 * time.Second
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

// A rank orders connections by how well they would serve. It is their health, if
// they may be used at all.
type rank = health

const unusable rank = untried

var errUnneeded = errors.New("it is not needed")

// rank needs up.mu.
func (c *conn) rank() rank {
	if !c.inPlay() || c.health == silent || c.verify() != nil {
		return unusable
	}
	return c.health
}

// steer makes every decision, from what is known now.
func (u *Upstream) steer(ctx context.Context, now time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.dialForNeeds(ctx, u.decide(now), now)
	u.steerCertified(ctx, now)
	u.dropIdleSessions(now)
}

// decide deals with the connections that there are, and returns how many more the pools
// need. Like all that it calls, it needs u.mu.
func (u *Upstream) decide(now time.Time) (needed int) {
	track(&u.troubleSince, u.leadRank() != healthy, now)
	u.noteTrials(now)
	u.chooseCluster(now)
	u.chooseLead(now)
	needed = u.fillPools(now)
	u.closeUseless(now)
	u.reportHealth(now)
	return needed
}

func (u *Upstream) leadRank() rank {
	if u.lead == nil {
		return unusable
	}
	return u.lead.rank()
}

// noteTrials keeps with each address what its new connections have found.
func (u *Upstream) noteTrials(now time.Time) {
	for _, c := range u.conns {
		switch {
		case u.addresses[c.endpoint] != c.address:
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
func (u *Upstream) triedAll() bool {
	for _, a := range u.addresses {
		if a.triedAt.Before(u.troubleSince) {
			return false
		}
	}
	return true
}

// searched reports whether a healthy member would have been found by now.
func (u *Upstream) searched(now time.Time) bool {
	return u.triedAll() || lasted(u.troubleSince, searchWait, now)
}

// chooseLead moves to a better member, if a new connection has found one.
func (u *Upstream) chooseLead(now time.Time) {
	best := u.lead
	for _, c := range u.conns {
		if c.pool == nil && u.better(c, best, now) {
			best = c
		}
	}
	old := u.lead
	if best == old {
		if old != nil && !old.inPlay() && lasted(u.troubleSince, replaceWait, now) {
			u.unlink()
			u.forgetToken()
		}
		return
	}

	// A peer may close a connection at any time, as nginx does after 1,000 calls. Its
	// streams go on, so that is no reason to start them again.
	stays := u.link != nil && old.spent && old.address == best.address
	for _, c := range u.conns {
		if c.pool != nil && (c.address != best.address || c.pool == &u.pools[ownCalls] && !stays) {
			c.retire()
		}
	}
	if !stays {
		u.unlink()
		u.link = &Link{up: u, endpoint: best.endpoint, history: u.history, user: u.cfg.Username}
		u.link.ctx, u.link.end = context.WithCancel(context.Background())
		u.log.Info("using a member", zap.Stringer("endpoint", best.endpoint))
	}
	u.lead = best
	u.assign(best, ownCalls)
	if best.who.Cluster != 0 {
		u.origin.Store(new(best.who))
	}
	if best.endpoint.TLS && !u.usedTLS {
		u.usedTLS = true
		u.listAddresses()
	}
	track(&u.troubleSince, best.health != healthy, now)
}

// better reports whether c should lead in place of other, which may be nil.
func (u *Upstream) better(c, other *conn, now time.Time) bool {
	switch rank := c.rank(); {
	case rank == unusable, rank == refusing && !c.address.named, rank < healthy && !u.searched(now):
		return false
	case other == nil || other.rank() == unusable:
		return true
	case other == u.lead && other.health < healthy && c.address == other.address && c.who.Member == other.who.Member:
		return false // The lead's next probe will say the same, or it is merely busy.
	default:
		return rank > other.rank() || rank == healthy && c.address.named && !other.address.named
	}
}

func (u *Upstream) assign(c *conn, k class) {
	c.pool = &u.pools[k]
	c.address.redial.Reset()
	c.address.nextDial = time.Time{}
}

func (u *Upstream) fit(c *conn) bool { return c.rank() != unusable && c.rank() >= u.leadRank() }

// fillPools gives new connections to the pools that need them, and returns how many
// more are needed. Calls go to the lead's address, and only on connections that are
// doing as well as the lead.
func (u *Upstream) fillPools(now time.Time) (needed int) {
	for k := range classes {
		p := &u.pools[k]
		p.usable = p.usable[:0]
		for _, c := range u.conns {
			if c.pool == p && u.fit(c) {
				p.usable = append(p.usable, c)
			}
		}
		// A lone member cannot prove a new connection while it defragments, so the usual
		// classes have theirs beforehand.
		wanted := k != maintenanceCalls || p.queue.Len() > 0
		needs := func() bool { return wanted && p.crowded(nil) && len(p.usable) < maxConns[k] }
		for _, c := range u.conns {
			if c.pool == nil && u.lead != nil && c.address == u.lead.address && u.fit(c) && needs() {
				u.assign(c, k)
				p.usable = append(p.usable, c)
			}
		}
		p.serveQueue()
		if needs() {
			needed++
		}
		track(&p.emptySince, wanted && len(p.usable) == 0, now)
		if err := u.refusal(p, now); err != nil {
			p.refuse(err)
		}
	}
	return needed
}

// closeUseless gives up the connections that are lost, disproved or not needed.
func (u *Upstream) closeUseless(now time.Time) {
	var lostMembers []uint64
	u.conns = slices.DeleteFunc(slices.Clone(u.conns), func(c *conn) bool {
		reason := u.reasonToClose(c, now)
		switch {
		case reason == nil:
			return false
		case c.pool == nil:
			c.address.nextDial = now.Add(c.address.redial.Next())
		case !errors.Is(reason, errUnneeded):
			lostMembers = append(lostMembers, c.who.Member)
			u.log.Warn("giving up a connection", zap.Stringer("endpoint", c.endpoint), zap.Int("calls", c.calls), zap.NamedError("reason", reason))
		}
		c.giveUp(reason)
		return true
	})
	for c := range u.allConns() {
		// A spent connection cannot be probed, so it shares the fate of its member's others.
		if c.spent && (c.pool == nil || c.pool.class != maintenanceCalls) && slices.Contains(lostMembers, c.who.Member) {
			c.giveUp(errSilent)
		}
	}
}

// reasonToClose is nil for a connection that is to stay open.
func (u *Upstream) reasonToClose(c *conn, now time.Time) error {
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	if c.pool == nil {
		// A slow member may yet prove itself, or finish the login that the others wait for.
		waiting := c.health == untried || c.health == silent || c.health == slow && c.compared != u.history
		if !c.retired && (waiting && now.Sub(c.dialedAt) < trialLife || c.own.loggingIn.Load()) {
			return nil
		}
		return errUnneeded
	}

	outdone := c.health < healthy && u.leadRank() == healthy && c.who.Member != u.lead.who.Member && c.pool.class != maintenanceCalls
	outdone = outdone && !c.spent
	track(&c.outdoneSince, outdone, now)
	track(&c.idleSince, c.calls == 0, now)
	spare := c != u.lead && (c.pool.onDemand() || !c.pool.crowded(c))
	switch err := c.verify(); {
	case c.calls == 0 && (c.retired || spare && lasted(c.idleSince, c.pool.idleTimeout(), now)) && !u.isWitness(c):
		return errUnneeded
	case err != nil:
		return err
	case outdone && c.pool == &u.pools[ownCalls], lasted(c.outdoneSince, outdoneWait, now):
		// The proxy's own calls can all be made again.
		return c.trouble
	}
	return nil
}

// isWitness reports whether c's probes are all that is known of a member to which a
// spent connection still carries calls.
func (u *Upstream) isWitness(c *conn) bool {
	return !c.spent && c.pool.class != ownCalls && !c.pool.onDemand() &&
		slices.ContainsFunc(u.conns, func(other *conn) bool {
			return other.spent && other.calls > 0 && other.who.Member == c.who.Member
		})
}

// dialForNeeds dials the lead's address for the pools, and others in search of a
// better member.
func (u *Upstream) dialForNeeds(ctx context.Context, needed int, now time.Time) {
	for _, a := range u.addresses {
		current := u.link != nil && u.link.endpoint == a.endpoint
		want, window := 0, int32(wideWindow)
		switch {
		case u.leadRank() == healthy && current:
			want = needed
			// Beside a healthy lead, new connections are for clients' calls.
			if u.pools[maintenanceCalls].queue.Len() == 0 {
				window = narrowWindow
			}
		case u.leadRank() == healthy && a.named && !u.lead.address.named:
			want = 1
		case u.leadRank() == healthy:
		case current:
			want = 1 + needed
		case u.link == nil || !u.lead.spent || u.lead.address.fault != nil:
			want = 1
		}
		trials := 0
		for _, c := range u.conns {
			if c.address == a && c.pool == nil {
				if trials++; now.Sub(c.dialedAt) < dialPatience {
					want--
				}
			}
		}
		for ; want > 0 && trials < maxTrials && !now.Before(a.nextDial); want, trials = want-1, trials+1 {
			u.dial(ctx, a, window)
		}
	}
}

func (u *Upstream) dial(ctx context.Context, a *address, window int32) {
	c, err := u.open(ctx, a, u.cfg.TLS, u.login, window)
	if err != nil {
		a.fault, a.triedAt, a.nextDial = err, time.Now(), time.Now().Add(a.redial.Next())
		return
	}
	u.conns = append(u.conns, c)
	u.probing.Go(c.run)
}
