package standby

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// presenceTTL is in seconds.
const presenceTTL = 3

// silent returns the members that do not answer this node.
func (n *Node) silent(ctx context.Context, members []*pb.Member) []*pb.Member {
	members = slices.Clone(members)
	var probes contain.Group
	for i, m := range members {
		probes.Go(func() {
			if n.Upstream.Serves(ctx, m) {
				members[i] = nil
			}
		})
	}
	probes.Wait()
	return slices.DeleteFunc(members, func(m *pb.Member) bool { return m == nil })
}

// absent returns the members that hold no presence key.
func (v *view) absent(members []*pb.Member) []*pb.Member {
	return slices.DeleteFunc(slices.Clone(members), func(m *pb.Member) bool { return v.present[m.ID] })
}

// down returns the members that are both absent and silent. Silence is not
// enough: this node may be the one that cannot reach them.
func (n *Node) down(ctx context.Context, v *view, members []*pb.Member) []*pb.Member {
	return n.silent(ctx, v.absent(members))
}

// announce marks this node's member as hosted, and as present while it has a
// leader. It also removes the marks of members that are gone.
func (n *Node) announce(ctx context.Context, v *view) error {
	m, id := n.running.Load(), n.dir.State.MemberID
	if m == nil || v.byID(id) == nil {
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
	own := mark{Format: markFormat, KnowsRetention: n.retention(v) != 0}
	if !v.hosted[id] || v.knowsRetention[id] != own.KnowsRetention {
		value, _ := json.Marshal(own) // Plain values cannot fail.
		ops = append(ops, clientv3.OpPut(hostedPrefix+hex(id), string(value)))
	}
	var err error
	switch {
	case m.Leader() == 0:
	case v.present[id] && n.lease != 0:
		_, err = n.Upstream.Renew(ctx, n.lease)
	default:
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
