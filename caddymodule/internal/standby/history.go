package standby

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/member"
)

// The leader compacts for the whole cluster, by its own setting, and etcd shows nobody what that
// is. So in a cluster that others run, any default would overrule them: one retention would
// discard history that they keep, and none would let it grow to the quota. A member without
// auto_compaction compacts nothing there, and passes the lead to a voter that has a setting.

const (
	// handOverAfter lets the cluster settle after the election, and handOverRetry spaces out
	// attempts, as each holds up writes.
	handOverAfter = 5 * time.Second
	handOverRetry = time.Minute
)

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
	switch {
	case retention != 0 || m.Leader() != self:
		n.handOverAt = time.Time{}
	case n.handOverAt.IsZero():
		n.handOverAt = time.Now().Add(handOverAfter)
	case time.Now().After(n.handOverAt) && !v.busy():
		n.handOverAt = time.Now().Add(handOverRetry)
		return n.handOver(ctx, v, m)
	}
	return nil
}

// handOver does nothing unless a voter that knows the retention answers.
func (n *Node) handOver(ctx context.Context, v *view, m *member.Member) error {
	for _, voter := range v.voters() {
		knows := !v.hosted[voter.ID] || v.knowsRetention[voter.ID]
		if voter.ID == n.dir.State.MemberID || !knows || !n.Upstream.Serves(ctx, voter) {
			continue
		}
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
