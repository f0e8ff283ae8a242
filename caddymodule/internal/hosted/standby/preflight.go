package standby

import (
	"context"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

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
