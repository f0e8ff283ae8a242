package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/recent"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// leaderGrace is etcd's own patience: three default election timeouts.
	leaderGrace = 3 * time.Second
	// leaderCheckWait bounds the wait for a member to say whether it has a leader.
	leaderCheckWait = 500 * time.Millisecond
)

// readiness is what the proxy says of the cluster. It follows from choice, which it never changes.
//
// It is slower to report a loss than choice is to act on one: a connection that is replaced within
// replaceWait is no fault, and streams outlast an election that ends within leaderGrace.
type readiness struct {
	mu     *stateLock
	log    *logQueue
	choice *choice
	// leaderCheck shares one question among the streams that open together.
	leaderCheck recent.Answer[error]
	// lostAt is nil while any member answers at all. It needs no lock.
	lostAt atomic.Pointer[time.Time]

	fault error
	// noLeader is whether a member has said so, and no other has been found with one.
	noLeader bool
	// leaderUnseenSince is since when no member with a leader has answered, not even a
	// ping. leader ends once that has lasted for leaderGrace.
	leaderUnseenSince time.Time
	leader            context.Context
	loseLeader        context.CancelFunc
}

func newReadiness(ch *choice) *readiness {
	r := &readiness{mu: ch.mu, log: ch.log, choice: ch, fault: errNotReached}
	r.leader, r.loseLeader = context.WithCancel(context.Background())
	return r
}

// Fault says why a call would not be served now, or is nil.
func (r *readiness) Fault() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.fault
}

// LostFor is how long no member has answered, or 0. One that answers without a leader is not lost.
func (r *readiness) LostFor() time.Duration {
	if at := r.lostAt.Load(); at != nil {
		return time.Since(*at)
	}
	return 0
}

// reachesAMember is true even of one that has yet to prove its history. It needs the lock.
func (c *conn) reachesAMember() bool {
	err := c.verify()
	return c.inPlay() && c.health != silent && (err == nil || errors.Is(err, errUncompared))
}

func (r *readiness) updateReadiness(now time.Time) {
	fault := r.findFault(now)
	switch {
	case fault == nil && r.fault != nil:
		r.log.add(zap.InfoLevel, "the cluster answers")
	case fault != nil && (r.fault == nil || errors.Is(r.fault, errNotReached)) && !errors.Is(fault, errNotReached):
		r.log.add(zap.WarnLevel, "the cluster does not answer", zap.Error(fault))
	}
	r.fault = fault

	if slices.ContainsFunc(r.choice.conns.shared, (*conn).reachesAMember) {
		r.lostAt.Store(nil)
	} else if r.lostAt.Load() == nil {
		r.lostAt.Store(new(now))
	}

	r.noLeader = r.choice.primary.rank() == leaderless && r.choice.searched(now)
	leaderSeen := slices.ContainsFunc(r.choice.conns.shared, func(c *conn) bool { return c.rank() >= slow })
	track(&r.leaderUnseenSince, !leaderSeen, now)
	if leaderSeen && r.leader.Err() != nil {
		r.leader, r.loseLeader = context.WithCancel(context.Background())
	} else if lasted(r.leaderUnseenSince, leaderGrace, now) {
		r.loseLeader()
	}
}

var errNotReached = errors.New("no member has answered yet")

func (r *readiness) findFault(now time.Time) error {
	primary, pools, addresses := r.choice.primary, &r.choice.conns.pools, r.choice.book.addresses
	switch {
	case primary.rank() == leaderless:
		return rpctypes.ErrNoLeader
	case primary != nil && primary.inPlay() && primary.rank() != healthy:
		return fmt.Errorf("no member serves; %w", primary.describe())
	case primary.rank() == healthy && len(pools[shortCalls].usable) > 0 && len(pools[waitingCalls].usable) > 0:
		return nil
	case !slices.ContainsFunc(pools[:maintenanceCalls], func(p pool) bool { return lasted(p.emptySince, replaceWait, now) }):
		return r.fault // Calls can wait that long for a new connection.
	case len(addresses) == 0:
		return errors.New("no endpoint is known yet")
	}
	var faults []string
	for _, a := range addresses {
		if a.fault != nil {
			faults = append(faults, a.fault.Error())
		}
	}
	if len(faults) == 0 {
		return errNotReached
	}
	slices.Sort(faults)
	advice := ""
	if len(r.choice.cluster.foreign) > 0 {
		advice = "; to move to another cluster, give endpoints that lead only there"
	}
	return fmt.Errorf("no member answers; %s%s", strings.Join(faults, "; "), advice)
}

// RequireLeader returns a context for a stream that wants to be told of a lost
// leader. As on etcd, it has ended already if there is none now, and otherwise ends
// only when there has been none for some time.
func (r *readiness) RequireLeader(ctx context.Context) context.Context {
	// A context that has ever had a child is 300 bytes larger, and a stream keeps its own for long.
	ctx, cancel := context.WithTimeout(context.Background(), wake.Allowance(ctx, leaderCheckWait+searchWait))
	defer cancel()
	answer, err := r.leaderCheck.Get(ctx, 0, r.askForLeader)
	// One member's word is not the cluster's, and Run may not have heard it yet.
	if err == nil && answer == nil {
		_ = r.mu.await(ctx, func() bool { return !r.noLeader && r.leader.Err() == nil })
	} else if Is(answer, rpctypes.ErrGRPCNoLeader) {
		_ = r.mu.await(ctx, func() bool { return r.noLeader || r.choice.primary.rank() >= slow })
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.noLeader {
		cancel()
		return ctx
	}
	return r.leader
}

// askForLeader returns nil if the primary's member has a leader.
func (r *readiness) askForLeader(context.Context) error {
	primary, was := r.choice.currentPrimary()
	if was < leaderless {
		return ErrUnreachable
	}
	ctx, cancel := context.WithTimeout(primary.ctx, leaderCheckWait)
	defer cancel()
	err := primary.ping(ctx)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case Is(err, rpctypes.ErrGRPCNoLeader):
		primary.setHealth(leaderless, rpctypes.ErrNoLeader)
	case was == leaderless:
		primary.probeNow.Ring()
	}
	return err
}
