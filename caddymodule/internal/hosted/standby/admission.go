package standby

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// ErrRefused marks a promotion that was not begun, and so changed nothing.
var ErrRefused = errors.New("promotion refused")

func refusal(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrRefused, fmt.Sprintf(format, args...))
}

// admit returns the plan by which a node joins, or why it must not. replace is
// nil or the member to remove first, and down lists the voters that are down.
func (v *view) admit(name, peerURL string, replace *pb.Member, down []*pb.Member) (*plan, error) {
	p := &plan{Phase: joining, Name: name, PeerURL: peerURL, Voters: len(v.voters()) + 1, Seats: max(len(v.voters()), v.plan.Seats)}
	if replace != nil {
		if p.Replace = replace.ID; !replace.IsLearner {
			if p.Voters--; !slices.Contains(down, replace) {
				return nil, refusal("%q is alive; only a dead voter is replaced", label(replace))
			}
		}
	}
	if v.busy() {
		return nil, refusal("another change of membership is under way, for %q", v.plan.Name)
	}
	for _, m := range v.members {
		switch {
		case m == replace:
		case m.Name == name || slices.Contains(m.PeerURLs, peerURL):
			return nil, refusal("member %q has this node's name or peer URL; if it is dead, name it with replace", label(m))
		case m.IsLearner:
			return nil, refusal("%q is already a learner; promote it, or name it with replace", label(m))
		}
	}
	// As etcd does, count on the new voter for nothing, unless it is the second.
	alive := len(v.voters()) - len(down)
	if quorum := p.Voters/2 + 1; alive < quorum && (p.Voters != 2 || alive != 1) {
		names := make([]string, len(down))
		for i, m := range down {
			names[i] = label(m)
		}
		return nil, refusal("it would risk quorum: %d voters need %d, and %d are alive; name a dead one with replace (down: %s)",
			p.Voters, quorum, alive, strings.Join(names, ", "))
	}
	return p, nil
}

// begin checks all that can be checked before anything changes, and takes the
// plan.
func (n *Node) begin(ctx context.Context, v *view, replace *pb.Member, down []*pb.Member) error {
	p, err := v.admit(n.Member.Name, n.Member.PeerURL, replace, down)
	if err != nil {
		return err
	}
	if err := n.preflight(ctx, v, down); err != nil {
		return refusal("this node could not start a member: %v", err)
	}
	if taken, err := n.setPlan(ctx, v, p); err != nil {
		return fmt.Errorf("writing the plan, which the node will follow if it was stored: %w", err)
	} else if !taken {
		return refusal("another node has just begun a change of membership")
	}
	n.promotion = newPromotion()
	return nil
}
