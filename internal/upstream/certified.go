package upstream

import (
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// etcd takes a name from a connection's certificate, so an Identity with an issuer needs
// connections of its own. They prove themselves like any other. But they only follow the primary,
// and have no say in which member or cluster that is, since what etcd shows them depends on their
// user's rights. There may be thousands, so one is probed again only when there is reason to doubt it.

const (
	// MaxCertified bounds those connections, for all identities together.
	MaxCertified = 4096
	// maxCertifiedPools bounds the identities and classes that have one or wait for one.
	maxCertifiedPools = 4 * MaxCertified
	// maxCertifiedTrials bounds the connections that are being dialled, each of which costs etcd a handshake.
	maxCertifiedTrials = 32
)

var (
	errIssuerNeedsTLS = status.Error(codes.FailedPrecondition, "etcd_proxy: an identity with an issuer needs TLS to etcd; give https endpoints")
	errTooManyNames   = status.Errorf(codes.ResourceExhausted, "etcd_proxy: all %d connections for identities with an issuer are in use", MaxCertified)
)

// certifiedKey gives an identity one connection for short and waiting calls, as its client would have
// at etcd itself.
func certifiedKey(id Identity, k class) poolKey {
	if k == shortCalls {
		k = waitingCalls
	}
	return poolKey{class: k, identity: id}
}

// A certifiedPool is the pool of one identity and class. It exists only while it has a connection
// or a call that waits.
type certifiedPool struct {
	pool
	// conns has those that are being dialled too.
	conns    []*conn
	redial   wake.Backoff
	nextDial time.Time
	// logged is whether a failure to connect is in the log.
	logged bool
}

func (cs *connections) poolOf(key poolKey) (*pool, error) {
	if key.identity == (Identity{}) {
		return &cs.pools[key.class], nil
	}
	if cs.certified[key] == nil {
		if len(cs.certified) >= maxCertifiedPools {
			return nil, errTooManyNames
		}
		cs.certified[key] = &certifiedPool{pool: pool{poolKey: key}, redial: wake.NewBackoff(retryInterval, probeInterval)}
	}
	return &cs.certified[key].pool, nil
}

// fillCertified has dial open connections at the primary's address, for the pools that need one.
func (cs *connections) fillCertified(primary *conn, dial func(Identity) (*conn, error), now time.Time) {
	var needy []*certifiedPool
	open, trials := 0, 0
	for key, p := range cs.certified {
		trying := cs.reviewCertified(p, primary, now)
		open, trials = open+len(p.conns), trials+trying
		switch {
		case p.queue.Len() == 0 && len(p.conns) == 0 && now.After(p.nextDial):
			delete(cs.certified, key)
		case p.queue.Len() == 0 || primary == nil || now.Before(p.nextDial) || len(p.usable) >= maxConns[p.class]:
		case !slices.ContainsFunc(p.conns, func(c *conn) bool { return c.pool == nil && now.Sub(c.dialedAt) < dialPatience }):
			needy = append(needy, p)
		}
	}
	slices.SortFunc(needy, func(a, b *certifiedPool) int { return a.emptySince.Compare(b.emptySince) })
	for _, p := range needy[:min(len(needy), max(0, maxCertifiedTrials-trials))] {
		switch {
		case !primary.endpoint.TLS:
			p.refuse(errIssuerNeedsTLS)
			continue
		case open < MaxCertified:
			open++
		case !cs.closeIdlestCertified():
			p.refuse(errTooManyNames)
			continue
		}
		c, err := dial(p.identity)
		if err != nil {
			cs.failedCertified(p, primary, err, now)
			continue
		}
		p.conns = append(p.conns, c)
		cs.probing.Go(c.run)
	}
}

// reviewCertified takes up a pool's new connections, gives up its useless ones, and serves or
// refuses its queue. It returns how many are still being dialled.
func (cs *connections) reviewCertified(p *certifiedPool, primary *conn, now time.Time) (trials int) {
	p.usable = p.usable[:0]
	p.conns = slices.DeleteFunc(p.conns, func(c *conn) bool {
		if primary != nil && c.address != primary.address {
			c.retire()
		}
		if c.fits(primary) {
			c.pool, p.usable = &p.pool, append(p.usable, c)
			p.redial.Reset()
			p.serveQueue()
		}
		reason := cs.reasonToClose(c, primary, now)
		switch {
		case reason != nil && c.pool == nil && !c.retired:
			if !errors.Is(reason, errUnneeded) {
				c.trouble = reason
			}
			cs.failedCertified(p, primary, c.describe(), now)
		case reason == nil && c.pool == nil:
			trials++
		}
		if reason != nil {
			c.giveUp(reason)
		}
		return reason != nil
	})
	track(&p.emptySince, p.queue.Len() > 0 && len(p.usable) == 0, now)
	if err := cs.refusal(&p.pool, now); err != nil {
		p.refuse(err)
	}
	return trials
}

func (cs *connections) failedCertified(p *certifiedPool, primary *conn, err error, now time.Time) {
	p.nextDial = now.Add(p.redial.Next())
	if primary.rank() == healthy && !p.logged {
		p.logged = true
		cs.log.add(zap.ErrorLevel, "cannot connect as an identity; etcd must trust its issuer", zap.String("name", p.identity.User), zap.Error(err))
	}
}

// closeIdlestCertified reports whether there was a connection with no call.
func (cs *connections) closeIdlestCertified() bool {
	var idlest *conn
	for _, c := range cs.all() {
		idle := c.pool != nil && c.pool.identity != Identity{} && c.calls == 0 && c.ctx.Err() == nil
		if idle && (idlest == nil || c.idleSince.Before(idlest.idleSince)) {
			idlest = c
		}
	}
	if idlest != nil {
		idlest.giveUp(errUnneeded)
	}
	return idlest != nil
}

// noteAsked is called before a request is sent, and after a failure that a probe would explain.
func (c *conn) noteAsked() { c.heardAtAsk.Store(c.frames.heard.Load()) }

// inDoubt is false of a certified connection on which something has come since the last request, while
// the member in use is well.
func (c *conn) inDoubt() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	unanswered := c.heardAtAsk.Load() == c.frames.heard.Load()
	return !c.certified() || unanswered || c.retired || c.choice.primary.rank() != healthy
}

func (c *conn) certified() bool { return c.tls.signFor != Identity{} }

// An askingStream tells its connection of each request.
type askingStream struct {
	grpc.ClientStream
	conn *conn
}

func (s askingStream) SendMsg(m any) error {
	s.conn.noteAsked()
	return s.ClientStream.SendMsg(m)
}
