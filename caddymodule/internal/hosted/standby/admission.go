package standby

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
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

// preflight finds what would stop the promotion only after a voter has been
// removed, which cannot be undone.
func (n *Node) preflight(ctx context.Context, v *view, down []*pb.Member) error {
	switch {
	case n.broken:
		return errors.New("its last member failed; restart Caddy first")
	case n.dir.HasData():
		return errors.New("data_dir holds a member that is not of this cluster; stop Caddy and move it away first")
	}
	if err := n.Member.Check(ctx); err != nil {
		return err
	}
	living := slices.DeleteFunc(v.voters(), func(m *pb.Member) bool { return slices.Contains(down, m) })
	if err := n.checkCluster(ctx, living); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return tokens.Compare(ctx, n.Member.AuthToken, n.Upstream.Callers(), n.Upstream.OwnCredential())
}

// checkCluster checks the node's rights, the cluster's version, and the way to the
// peer ports of its living voters. It notes the cluster's quota.
func (n *Node) checkCluster(ctx context.Context, living []*pb.Member) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	// Like a change of membership, this is for root alone.
	if _, err := pb.NewAuthClient(n.Upstream.Own()).RoleList(ctx, &pb.AuthRoleListRequest{}); err != nil {
		return advise(err)
	}
	status, err := n.Upstream.Status(ctx)
	if err != nil {
		return advise(err)
	}
	if err := checkSkew(version.Version, status.Version); err != nil {
		return err
	}
	n.dir.State.ClusterQuota = status.DbSizeQuota
	if err := n.dir.Save(); err != nil {
		return err
	}
	for _, m := range living {
		for _, url := range m.PeerURLs {
			if _, err = upstream.AskPeer(ctx, url, n.Member.PeerTLS); err == nil {
				return nil
			}
		}
	}
	return fmt.Errorf("no voter answers at its peer URL; check peer_tls and the network: %w", err)
}

// checkSkew allows what a rolling upgrade does: a member of the cluster's minor
// version, or of the next. etcd itself would join a much older one.
func checkSkew(hosted, cluster string) error {
	var major, minor, theirMajor, theirMinor int
	_, err := fmt.Sscanf(hosted+" "+cluster, "%d.%d.%s %d.%d", &major, &minor, new(string), &theirMajor, &theirMinor)
	if err != nil || major != theirMajor || minor != theirMinor && minor != theirMinor+1 {
		return fmt.Errorf("it would be etcd %s, which joins only %d.%d and %d.%d, and the cluster runs %q", hosted, major, minor-1, major, minor, cluster)
	}
	return nil
}
