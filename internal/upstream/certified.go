package upstream

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// etcd takes a name from a connection's certificate, so an Identity with an issuer needs
// connections of its own. They prove themselves and are probed like any other. But they only
// follow the lead, and have no say in which member or cluster that is, since what etcd shows
// them depends on their user's rights.

const (
	// maxCertified bounds those connections, for all identities together.
	maxCertified = 1024
	// maxCertifiedPools bounds the identities and classes that have one or wait for one.
	maxCertifiedPools = 4 * maxCertified
	// maxCertifiedTrials bounds the connections that are being dialled, each of which costs etcd a handshake.
	maxCertifiedTrials = 32
)

var (
	errIssuerNeedsTLS = status.Error(codes.FailedPrecondition, "etcd_proxy: an identity with an issuer needs TLS to etcd; give https endpoints")
	errTooManyNames   = status.Errorf(codes.ResourceExhausted, "etcd_proxy: all %d connections for identities with an issuer are in use", maxCertified)
)

// A certifiedPool is the pool of one identity and class. It exists only while it has a connection
// or a call that waits. Like all in this file, it needs Upstream.mu.
type certifiedPool struct {
	pool
	// conns has those that are being dialled too.
	conns    []*conn
	redial   wake.Backoff
	nextDial time.Time
	// logged is whether a failure to connect is in the log.
	logged bool
}

func (u *Upstream) poolOf(key poolKey) (*pool, error) {
	if key.identity == (Identity{}) {
		return &u.pools[key.class], nil
	}
	if u.certified[key] == nil {
		if len(u.certified) >= maxCertifiedPools {
			return nil, errTooManyNames
		}
		u.certified[key] = &certifiedPool{pool: pool{poolKey: key}, redial: wake.NewBackoff(retryInterval, probeInterval)}
	}
	return &u.certified[key].pool, nil
}

// allConns gives those of u.conns, and those of the certified pools.
func (u *Upstream) allConns() iter.Seq[*conn] {
	return func(yield func(*conn) bool) {
		stopped := func(c *conn) bool { return !yield(c) }
		if slices.ContainsFunc(u.conns, stopped) {
			return
		}
		for _, p := range u.certified {
			if slices.ContainsFunc(p.conns, stopped) {
				return
			}
		}
	}
}

// steerCertified comes after the lead has been chosen.
func (u *Upstream) steerCertified(ctx context.Context, now time.Time) {
	var needy []*certifiedPool
	open, trials := 0, 0
	for key, p := range u.certified {
		trying := u.reviewCertified(p, now)
		open, trials = open+len(p.conns), trials+trying
		switch {
		case p.queue.Len() == 0 && len(p.conns) == 0 && now.After(p.nextDial):
			delete(u.certified, key)
		case p.queue.Len() == 0 || u.lead == nil || now.Before(p.nextDial) || len(p.usable) >= maxConns[p.class]:
		case !slices.ContainsFunc(p.conns, func(c *conn) bool { return c.pool == nil && now.Sub(c.dialedAt) < dialPatience }):
			needy = append(needy, p)
		}
	}
	slices.SortFunc(needy, func(a, b *certifiedPool) int { return a.emptySince.Compare(b.emptySince) })
	for _, p := range needy[:min(len(needy), max(0, maxCertifiedTrials-trials))] {
		switch {
		case !u.lead.endpoint.TLS:
			p.refuse(errIssuerNeedsTLS)
		case open < maxCertified:
			open++
			u.dialCertified(ctx, p, now)
		case u.closeIdlestCertified():
			u.dialCertified(ctx, p, now)
		default:
			p.refuse(errTooManyNames)
		}
	}
}

// reviewCertified takes up a pool's new connections, gives up its useless ones, and serves or
// refuses its queue. It returns how many are still being dialled.
func (u *Upstream) reviewCertified(p *certifiedPool, now time.Time) (trials int) {
	p.usable = p.usable[:0]
	p.conns = slices.DeleteFunc(p.conns, func(c *conn) bool {
		if u.lead != nil && c.address != u.lead.address {
			c.retire()
		}
		if u.fit(c) {
			c.pool, p.usable = &p.pool, append(p.usable, c)
			p.redial.Reset()
			p.serveQueue()
		}
		reason := u.reasonToClose(c, now)
		switch {
		case reason != nil && c.pool == nil && !c.retired:
			if !errors.Is(reason, errUnneeded) {
				c.trouble = reason
			}
			u.failedCertified(p, c.describe(), now)
		case reason == nil && c.pool == nil:
			trials++
		}
		if reason != nil {
			c.giveUp(reason)
		}
		return reason != nil
	})
	track(&p.emptySince, p.queue.Len() > 0 && len(p.usable) == 0, now)
	if err := u.refusal(&p.pool, now); err != nil {
		p.refuse(err)
	}
	return trials
}

func (u *Upstream) failedCertified(p *certifiedPool, err error, now time.Time) {
	p.nextDial = now.Add(p.redial.Next())
	if u.leadRank() == healthy && !p.logged {
		p.logged = true
		u.log.Error("cannot connect as an identity; etcd must trust its issuer", zap.String("name", p.identity.User), zap.Error(err))
	}
}

func (u *Upstream) dialCertified(ctx context.Context, p *certifiedPool, now time.Time) {
	files := u.cfg.TLS
	files.signFor = p.identity
	c, err := u.open(ctx, u.lead.address, files, u.login, narrowWindow)
	if err != nil {
		u.failedCertified(p, err, now)
		return
	}
	p.conns = append(p.conns, c)
	u.probing.Go(c.run)
}

// closeIdlestCertified reports whether there was a connection with no call.
func (u *Upstream) closeIdlestCertified() bool {
	var idlest *conn
	for c := range u.allConns() {
		if c.pool != nil && c.pool.identity != (Identity{}) && c.calls == 0 && c.ctx.Err() == nil && (idlest == nil || c.idleSince.Before(idlest.idleSince)) {
			idlest = c
		}
	}
	if idlest != nil {
		idlest.giveUp(errUnneeded)
	}
	return idlest != nil
}
