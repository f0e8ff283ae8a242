package standby

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
)

// The leader compacts for the whole cluster, by its own setting, and etcd shows nobody what that
// is. So in a cluster that others run, any default would overrule them: one retention would
// discard history that they keep, and none would let it grow to the quota. A member without
// auto_compaction compacts nothing there, and passes the lead to a voter that has a setting.

const (
	// handOverAfter lets the cluster settle after the election. handOverInterval spaces out
	// attempts, as each holds up writes, and whatever brought the lead here may do so again.
	handOverAfter    = 5 * time.Second
	handOverInterval = time.Minute
)

// A succession says when a member passes the lead on, and to whom.
type succession struct {
	// leadingSince is zero while another member leads.
	leadingSince, triedAt time.Time
	// last is the other voter that led, or was offered the lead, most recently.
	last uint64
}

func (s *succession) observe(now time.Time, self, leader uint64) {
	switch {
	case leader != self:
		s.leadingSince, s.last = time.Time{}, cmp.Or(leader, s.last)
	case s.leadingSince.IsZero():
		s.leadingSince = now
	}
}

func (s *succession) due(now time.Time) bool {
	settled := !s.leadingSince.IsZero() && now.Sub(s.leadingSince) >= handOverAfter
	return settled && now.Sub(s.triedAt) >= handOverInterval
}

// order begins after last, and ends with it. That voter may have been relieved for its
// maintenance, have lost the lead by being slow, or have failed to take it.
func (s *succession) order(voters []*pb.Member) []*pb.Member {
	next := slices.IndexFunc(voters, func(m *pb.Member) bool { return m.ID == s.last }) + 1
	return slices.Concat(voters[next:], voters[:next])
}

// retention is how much history the member is to keep: negative for all, and 0 if it does not know.
func (n *Node) retention(v *view) time.Duration {
	configured := n.wanted.Load().Member.Compaction
	underToken := n.Discovery.Token != "" || n.dir.State.Discovered != ""
	runByOthers := slices.ContainsFunc(v.voters(), func(m *pb.Member) bool {
		hasRun := len(m.ClientURLs) > 0
		return hasRun && !v.hosted[m.ID] && m.ID != n.dir.State.MemberID
	})
	if configured == 0 && underToken && !runByOthers {
		return member.DefaultRetention
	}
	return configured
}

// retainAsConfigured is for when the cluster cannot be read. That does not change a default.
func (n *Node) retainAsConfigured() {
	m, configured := n.running.Load(), n.wanted.Load().Member.Compaction
	if m != nil && configured != 0 {
		m.Retain(configured)
	}
}

// keepHistory sets the member's retention, and gives up the lead if that is not known.
func (n *Node) keepHistory(ctx context.Context, v *view) error {
	m, self := n.running.Load(), n.dir.State.MemberID
	if m == nil || v.byID(self) == nil {
		n.retainAsConfigured()
		return nil
	}
	retention := n.retention(v)
	m.Retain(retention)
	n.succession.observe(time.Now(), self, m.Leader())
	if retention != 0 || v.busy() || !n.succession.due(time.Now()) {
		return nil
	}
	n.succession.triedAt = time.Now()
	return n.handOver(ctx, v, m)
}

// handOver does nothing unless a voter that knows the retention answers.
func (n *Node) handOver(ctx context.Context, v *view, m *member.Member) error {
	self := n.dir.State.MemberID
	for _, voter := range n.succession.order(v.voters()) {
		knows := !v.hosted[voter.ID] || v.knowsRetention[voter.ID]
		if voter.ID == self || !knows || !n.Upstream.Serves(ctx, voter) {
			continue
		}
		// Asking takes time, and raft would pass the request on to a later leader.
		if m.Leader() != self {
			return nil
		}
		n.succession.last = voter.ID
		n.log.Info("passing the lead on, as this member has no auto_compaction", zap.String("to", label(voter)))
		brief, cancel := context.WithTimeout(ctx, stepTimeout)
		err := m.HandOver(brief, voter.ID)
		cancel()
		if err != nil {
			return fmt.Errorf("passing the lead to %q: %w", label(voter), err)
		}
		return nil
	}
	return nil
}
