package upstream

import (
	"context"
	"errors"
	"fmt"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// A probe is a linearizable read, so its answer shows that a call would be served.
// Its lack shows little: the member may be gone, or only defragmenting. So while a
// probe is late the member is also pinged, with a call that touches neither raft nor
// the disk. Lateness is counted in ticks and not read from the clock, so that a
// pause of this process is not held against the member.
const (
	probeInterval = time.Second
	// retryInterval is between the probes of a connection that is not healthy.
	retryInterval = 200 * time.Millisecond
	// probeGap is the least time between probes, however many callers ask.
	probeGap = 50 * time.Millisecond
	// probeTimeout is longer than etcd's own, by default.
	probeTimeout = 10 * time.Second

	tick = 250 * time.Millisecond
	// A probe is late after lateTicks. A connection is lost after lostTicks in which
	// nothing was heard.
	lateTicks = 8
	lostTicks = 20
)

// A health is how a connection's last probe went. A higher one is better.
type health uint8

const (
	untried health = iota
	// silent is a member that answers nothing, not even a ping.
	silent
	// refusing is one that answers with an error, as a learner does.
	refusing
	leaderless
	// slow is one that has a leader, and answers only pings in time.
	slow
	healthy
)

// A rank orders connections by how well they would serve. It is their health, if
// they may be used at all.
type rank = health

const unusable rank = untried

// rank needs the lock. c may be nil.
func (c *conn) rank() rank {
	if c == nil || !c.inPlay() || c.health == silent || c.verify() != nil {
		return unusable
	}
	return c.health
}

var (
	errSilent = errors.New("it does not answer")
	errSlow   = errors.New("it answers pings, and has not finished a read in time")
)

// keepProbing returns once there is nothing more to learn of the connection. An
// error is a reason to give it up.
func (c *conn) keepProbing() error {
	for {
		state, err := c.examine()
		switch {
		case c.ctx.Err() != nil:
			return nil
		case unsent(err):
			c.spend()
			return nil
		case state == silent:
			return err
		case state != untried:
			c.setHealth(state, err)
		}
		interval := retryInterval
		if state == healthy {
			interval = probeInterval
		}
		if !wake.Sleep(c.ctx, probeGap) || !c.probeNow.Wait(c.ctx, interval-probeGap) {
			return nil
		}
		for state == healthy && !c.inDoubt() && c.ctx.Err() == nil {
			c.probeNow.Wait(c.ctx, probeInterval)
		}
	}
}

func (c *conn) setHealth(state health, trouble error) {
	c.mu.with(func() {
		if c.health != state || c.pool == nil {
			c.mu.changed.Ring()
		}
		c.health, c.trouble = state, trouble
		if state == healthy && c == c.choice.primary {
			c.choice.servedAt = time.Now()
		}
	})
}

// examine makes one probe, and reports on it while it is late. It returns untried
// if the answer says nothing of the member's health.
func (c *conn) examine() (health, error) {
	ctx, cancel := context.WithTimeout(c.ctx, probeTimeout)
	var asking contain.Group
	defer asking.Wait()
	defer cancel()
	probed, pinged := make(chan error, 1), make(chan error, 1)
	asking.Go(func() { probed <- contain.Do(func() error { return c.probe(ctx) }) })

	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	late, quiet, pinging, heard := 0, 0, false, c.frames.heard.Load()
	for {
		select {
		case err := <-probed:
			if ctx.Err() != nil && c.ctx.Err() == nil {
				c.own.token.Store(nil) // It may be what the member waits for; see logins.
			}
			return diagnose(err, late >= lateTicks, c.frames.heard.Load() > 0)
		case err := <-pinged:
			pinging = false
			if err != nil {
				return diagnose(err, false, true)
			}
		case <-ticker.C:
			late, quiet = late+1, quiet+1
			if now := c.frames.heard.Load(); now != heard {
				heard, quiet = now, 0
			}
			switch {
			case quiet >= lostTicks:
				return silent, errSilent
			case quiet >= lateTicks:
				c.setHealth(silent, errSilent)
			case late >= lateTicks && quiet == 0:
				c.setHealth(slow, errSlow)
			}
			if !pinging {
				pinging = true
				asking.Go(func() { pinged <- c.ping(ctx) })
			}
		}
	}
}

// diagnose says what a probe's outcome shows. connected is whether the peer has ever
// spoken.
func diagnose(err error, late, connected bool) (health, error) {
	switch {
	case err == nil && !late:
		return healthy, nil
	case !connected:
		return silent, errors.New(status.Convert(err).Message())
	case Is(err, rpctypes.ErrGRPCNoLeader):
		return leaderless, rpctypes.ErrNoLeader
	case Is(err, rpctypes.ErrGRPCLeaderChanged, rpctypes.ErrGRPCTimeoutDueToLeaderFail):
		return untried, nil
	case err == nil, Is(err, rpctypes.ErrGRPCTimeout), status.Code(err) == codes.DeadlineExceeded, errors.Is(err, context.DeadlineExceeded):
		return slow, errSlow
	}
	return refusing, errors.New(status.Convert(err).Message())
}

// ping returns nil for any answer but that there is no leader, or no member. etcd
// gives the first before it looks at what is asked.
func (c *conn) ping(ctx context.Context) error {
	_, err := healthpb.NewHealthClient(c.client).Check(asProxy(ctx, nil), &healthpb.HealthCheckRequest{})
	if status.Code(err) == codes.Unavailable || Is(err, rpctypes.ErrGRPCNoLeader) {
		return err
	}
	return nil
}

// probe asks whatever the connection has yet to prove, and then reads.
func (c *conn) probe(ctx context.Context) error {
	var shown proof
	var h *history
	c.mu.with(func() { shown, h = c.proof, c.choice.cluster.history })
	if !shown.asked {
		who, err := identify(ctx, c.client)
		if err != nil {
			return err
		}
		shown.asked, shown.who = true, who
	}
	var expected expectation
	record := func() {
		c.proof, expected = shown, c.address.expectation
		c.own.answeredBy(shown.who.Member, expected.trusts(shown, h) && !c.retired)
	}
	c.mu.with(record)

	kv := pb.NewKVClient(c.own)
	if shown.compared != h && (shown.who.Cluster == h.cluster || shown.who.Cluster == 0) {
		found, err := unproved, error(nil)
		if expected.named {
			found, err = compare(ctx, kv, h.knownPut.Load())
		} else if shown.who.Cluster != 0 && expected.allows(shown.who.Member) {
			found, err = c.proveLearned(ctx, shown.who, h)
		}
		if err != nil {
			return err
		}
		shown.compared, shown.evidence = h, found
		c.mu.with(record)
	}

	// etcd checks the credential after it has heard from a quorum, so a refusal says as
	// much of its health as an answer.
	first, _ := keyspace.Prefix(c.choice.confinedTo())
	resp, err := kv.Range(ctx, &pb.RangeRequest{Key: first, CountOnly: true})
	if Denied(err) {
		return nil
	} else if err != nil {
		return err
	}
	c.mu.with(func() { c.answeredAs(originOf(resp.Header)); c.shareToken() })
	return nil
}

// answeredAs takes note of a probe's header. Behind another proxy, the member and
// even the cluster can change under one connection. It needs the lock.
func (c *conn) answeredAs(who Origin) {
	if c.who.Cluster != who.Cluster {
		c.mu.changed.Ring()
	}
	c.who = who
	if c.choice.primary == c && c.verify() == nil {
		c.choice.origin.Store(&who)
	}
}

// describe says what is wrong with the connection.
func (c *conn) describe() error {
	cause := c.trouble
	if err := c.verify(); err != nil && c.asked && (cause == nil || !errors.Is(err, errUncompared)) {
		cause = err
	} else if cause == nil {
		cause = errSpent
	}
	return fmt.Errorf("%s: %w", c.endpoint, cause)
}
