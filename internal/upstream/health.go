package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// leaderGrace is etcd's own patience: three default election timeouts.
	leaderGrace = 3 * time.Second
	// leaderCheckWait bounds the wait for a member to say whether it has a leader.
	leaderCheckWait = 500 * time.Millisecond
)

// A report is what the proxy says of the cluster.
type report struct {
	fault error
	// servedAt is when the lead's last probe was answered.
	servedAt time.Time
	// troubleSince is since when there has been no healthy lead.
	troubleSince time.Time

	// noLeader is whether a member has said so, and no other has been found with one.
	noLeader bool
	// leaderUnseenSince is since when no member with a leader has answered, not even a
	// ping. leader ends once that has lasted for leaderGrace.
	leaderUnseenSince time.Time
	leader            context.Context
	loseLeader        context.CancelFunc
}

// Fault says why a call would not be served now, or is nil.
func (u *Upstream) Fault() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.fault
}

// ServedSince reports whether the current member has made a linearizable read for
// the proxy since t.
func (u *Upstream) ServedSince(t time.Time) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.servedAt.After(t)
}

// reportHealth needs u.mu.
func (u *Upstream) reportHealth(now time.Time) {
	fault := u.findFault(now)
	switch {
	case fault == nil && u.fault != nil:
		u.log.Info("the cluster answers")
	case fault != nil && (u.fault == nil || errors.Is(u.fault, errNotReached)) && !errors.Is(fault, errNotReached):
		u.log.Warn("the cluster does not answer", zap.Error(fault))
	}
	u.fault = fault

	u.noLeader = u.leadRank() == leaderless && u.searched(now)
	leaderSeen := slices.ContainsFunc(u.conns, func(c *conn) bool { return c.rank() >= slow })
	track(&u.leaderUnseenSince, !leaderSeen, now)
	if leaderSeen && u.leader.Err() != nil {
		u.leader, u.loseLeader = context.WithCancel(context.Background())
	} else if lasted(u.leaderUnseenSince, leaderGrace, now) {
		u.loseLeader()
	}
}

var errNotReached = errors.New("no member has answered yet")

func (u *Upstream) findFault(now time.Time) error {
	switch lead := u.lead; {
	case u.leadRank() == leaderless:
		return rpctypes.ErrNoLeader
	case lead != nil && lead.inPlay() && lead.rank() != healthy:
		return fmt.Errorf("no member serves; %w", lead.describe())
	case u.leadRank() == healthy && len(u.pools[shortCalls].usable) > 0 && len(u.pools[waitingCalls].usable) > 0:
		return nil
	case !slices.ContainsFunc(u.pools[:maintenanceCalls], func(p pool) bool { return lasted(p.emptySince, replaceWait, now) }):
		return u.fault // Calls can wait that long for a new connection.
	case len(u.addresses) == 0:
		return errors.New("no endpoint is known yet")
	}
	var faults []string
	for _, a := range u.addresses {
		if a.fault != nil {
			faults = append(faults, a.fault.Error())
		}
	}
	if len(faults) == 0 {
		return errNotReached
	}
	slices.Sort(faults)
	advice := ""
	if len(u.sightings) > 0 {
		advice = "; to move to another cluster, give endpoints that lead only there"
	}
	return fmt.Errorf("no member answers; %s%s", strings.Join(faults, "; "), advice)
}

// RequireLeader returns a context for a stream that wants to be told of a lost
// leader. As on etcd, it has ended already if there is none now, and otherwise ends
// only when there has been none for some time.
func (u *Upstream) RequireLeader(ctx context.Context) context.Context {
	// A context that has ever had a child is 300 bytes larger, and a stream keeps its own for long.
	ctx, cancel := context.WithTimeout(context.Background(), wake.Allowance(ctx, leaderCheckWait+searchWait))
	defer cancel()
	answer, err := u.leaderCheck.Get(ctx, 0, u.askForLeader)
	// One member's word is not the cluster's, and Run may not have heard it yet.
	if err == nil && answer == nil {
		_ = u.await(ctx, func() bool { return !u.noLeader && u.leader.Err() == nil })
	} else if Is(answer, rpctypes.ErrGRPCNoLeader) {
		_ = u.await(ctx, func() bool { return u.noLeader || u.leadRank() >= slow })
	}

	u.mu.Lock()
	defer u.mu.Unlock()
	if u.noLeader {
		cancel()
		return ctx
	}
	return u.leader
}

// askForLeader returns nil if the lead's member has a leader.
func (u *Upstream) askForLeader(context.Context) error {
	lead, was := u.currentLead()
	if was < leaderless {
		return ErrUnreachable
	}
	ctx, cancel := context.WithTimeout(lead.ctx, leaderCheckWait)
	defer cancel()
	err := lead.ping(ctx)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case Is(err, rpctypes.ErrGRPCNoLeader):
		lead.setHealth(leaderless, rpctypes.ErrNoLeader)
	case was == leaderless:
		lead.probeNow.Ring()
	}
	return err
}

func (u *Upstream) currentLead() (*conn, rank) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.lead, u.leadRank()
}

func (u *Upstream) hasMember() bool {
	_, rank := u.currentLead()
	return rank != unusable
}
