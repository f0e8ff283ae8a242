package standby

import (
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
)

const (
	// abandonAfter is how long a plan may go without a write before others undo it.
	abandonAfter = 15 * time.Second
	// restAfterFailure gives other nodes their turn at a seat.
	restAfterFailure = time.Minute
	// maxGap is the longest between two looks that still counts as watching.
	maxGap = 3 * stepTimeout
)

// A watchdog is what a node has seen without a break: it starts over after a
// loss of quorum, or a pause of its own.
type watchdog struct {
	lookedAt  time.Time
	downSince map[uint64]time.Time
	// planRev has been the plan's revision since planSince.
	planRev   int64
	planSince time.Time
	restUntil time.Time
}

func (w *watchdog) startOver() { *w = watchdog{restUntil: w.restUntil} }

// guard undoes an abandoned plan, and takes a seat if this node is to.
func (n *Node) guard(ctx context.Context, v *view) error {
	w, now := &n.watchdog, time.Now()
	if now.Sub(w.lookedAt) > maxGap {
		w.startOver()
	}
	if w.lookedAt = now; w.planRev != v.planRev {
		w.planRev, w.planSince = v.planRev, now
	}
	switch p := v.plan; {
	case p.Phase == joining && now.Sub(w.planSince) >= abandonAfter:
		p.Phase = undoing
		_, err := n.setPlan(ctx, v, &p)
		return err
	case p.Phase == vacant && len(v.voters()) >= p.Seats:
		_, err := n.setPlan(ctx, v, nil)
		return err
	case n.ReplaceAfter == 0 || n.dir.HasData():
		w.downSince = nil
		return nil
	}

	hosted := slices.DeleteFunc(v.voters(), func(m *pb.Member) bool { return !v.hosted[m.ID] })
	var overdue *pb.Member
	downSince := map[uint64]time.Time{}
	for _, m := range n.down(ctx, v, hosted) {
		since, seen := w.downSince[m.ID]
		if !seen {
			since = time.Now()
			n.log.Warn("a voter is down", zap.String("name", label(m)), zap.Duration("replace_after", n.ReplaceAfter))
		}
		// A node that has lost its own data can only take its own seat back.
		if downSince[m.ID] = since; now.Sub(since) >= n.ReplaceAfter && (overdue == nil || m.Name == n.Member.Name) {
			overdue = m
		}
	}
	w.downSince = downSince
	if now.Before(w.restUntil) || v.busy() || overdue == nil && v.plan.Phase != vacant {
		return nil
	}
	return n.begin(ctx, v, overdue, n.down(ctx, v, v.voters()))
}
