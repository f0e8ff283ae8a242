package standby

import (
	"context"
	"errors"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const (
	// abandonAfter is how long a plan may go without a write before others undo it.
	abandonAfter = 15 * time.Second
	// restAfterFailure gives other nodes their turn at a seat.
	restAfterFailure = time.Minute
	// presenceTTL is in seconds.
	presenceTTL = 3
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

// guard undoes an abandoned plan, and takes a seat if this node is to.
func (n *Node) guard(ctx context.Context, v *view) error {
	w, now := &n.watchdog, time.Now()
	if now.Sub(w.lookedAt) > maxGap {
		*w = watchdog{restUntil: w.restUntil}
	}
	if w.lookedAt = now; w.planRev != v.planRev {
		w.planRev, w.planSince = v.planRev, now
	}
	switch p := v.plan; {
	case p.Phase == joining && now.Sub(w.planSince) >= abandonAfter:
		p.Phase = undoing
		_, err := n.setPlan(ctx, v, &p)
		return err
	case p.Phase == vacant && len(v.voters()) >= p.Voters:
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
	switch {
	case now.Before(w.restUntil):
	case v.plan.Phase == vacant:
		return n.begin(ctx, v, nil)
	case v.planRev == 0 && overdue != nil:
		return n.begin(ctx, v, overdue)
	}
	return nil
}

// announce marks this node's member as hosted, and as present while it has a
// leader. It also removes the marks of members that are gone.
func (n *Node) announce(ctx context.Context, v *view) error {
	m, id := n.running.Load(), n.dir.State.MemberID
	if m == nil || !m.HasLeader() || v.byID(id) == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	var ops []clientv3.Op
	for other := range v.hosted {
		if v.byID(other) == nil {
			ops = append(ops, clientv3.OpDelete(hostedPrefix+hex(other)))
		}
	}
	if !v.hosted[id] {
		ops = append(ops, clientv3.OpPut(hostedPrefix+hex(id), hostedValue))
	}
	var err error
	if v.present[id] && n.lease != 0 {
		err = n.renewPresence(ctx)
	} else {
		var grant *pb.LeaseGrantResponse
		if grant, err = pb.NewLeaseClient(n.Upstream.Own()).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: presenceTTL}); err == nil {
			n.lease = grant.ID
			ops = append(ops, clientv3.OpPut(presentPrefix+hex(id), "", clientv3.WithLease(clientv3.LeaseID(n.lease))))
		}
	}
	if len(ops) > 0 {
		_, failed := n.Upstream.KV().Txn(ctx).Then(ops...).Commit()
		err = errors.Join(err, failed)
	}
	return advise(err)
}

// renewPresence leaves its stream to end with ctx.
func (n *Node) renewPresence(ctx context.Context) error {
	link, err := n.Upstream.Link(ctx)
	if err != nil {
		return err
	}
	stream, err := pb.NewLeaseClient(link.Own()).LeaseKeepAlive(ctx)
	if err == nil {
		_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: n.lease})
		_, err = stream.Recv()
	}
	return err
}
