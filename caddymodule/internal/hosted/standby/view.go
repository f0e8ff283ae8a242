package standby

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// The stored format. hostedPrefix and presentPrefix are followed by a member's
// ID in hex. The first marks a member that a node of this kind hosts. The second
// is held by a lease while that member has a leader.
const (
	keyPrefix     = "/_etcd/standby/"
	planKey       = keyPrefix + "plan"
	hostedPrefix  = keyPrefix + "hosted/"
	presentPrefix = keyPrefix + "present/"

	planFormat = 1
	markFormat = 1
)

// A mark is the value of a key under hostedPrefix.
type mark struct {
	Format int `json:"format"`
	// KnowsRetention is whether the member knows how much history to keep when it leads.
	KnowsRetention bool `json:"knows_retention,omitempty"`
}

// A plan is the one change of membership that may be under way, and so also the
// mutex on such changes. It has no lease, as it must outlive its author for
// others to undo it. Every write of it compares its revision.
type plan struct {
	Format int   `json:"format"`
	Phase  phase `json:"phase"`
	// Name and PeerURL are the node that is joining.
	Name    string `json:"name,omitempty"`
	PeerURL string `json:"peer_url,omitempty"`
	// Replace is the ID of the member that goes first, or 0.
	Replace uint64 `json:"replace,omitempty,string"`
	// Voters is how many there are to be. Nobody joins once there are that many.
	Voters int `json:"voters,omitempty"`
	// Seats is how many voters there were before any was removed. A plan that ends
	// with fewer becomes vacant.
	Seats int `json:"seats"`
}

type phase string

const (
	// joining is its author's to advance, and is rewritten at each step.
	joining phase = "joining"
	// undoing is anybody's to finish.
	undoing phase = "undoing"
	// vacant is a seat whose voter was removed by a plan that was then undone.
	vacant phase = "vacant"
)

// A view is the cluster as a quorum had it a moment ago.
type view struct {
	cluster uint64
	members []*pb.Member
	// planRev is 0 if there is no plan.
	plan    plan
	planRev int64
	// Of the hosted members, those in knowsRetention have that in their marks.
	hosted, knowsRetention, present map[uint64]bool
}

func hex(id uint64) string { return strconv.FormatUint(id, 16) }

// look reads the keys first, so that no key is of a member too new for the list.
func (n *Node) look(ctx context.Context) (*view, error) {
	if fault := n.Upstream.Fault(); fault != nil {
		return nil, fault
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	keys, err := n.Upstream.KV().Get(ctx, keyPrefix, clientv3.WithPrefix())
	if err != nil {
		return nil, advise(err)
	}
	list, err := n.membership().MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
	if err != nil {
		return nil, advise(err)
	}
	if !slices.EqualFunc(list.Members, n.Upstream.Members(), func(a, b *pb.Member) bool { return proto.Equal(a, b) }) {
		n.Upstream.Resync()
	}
	v := &view{cluster: list.Header.GetClusterId(), members: list.Members}
	v.hosted, v.knowsRetention, v.present = map[uint64]bool{}, map[uint64]bool{}, map[uint64]bool{}
	for _, kv := range keys.Kvs {
		key := string(kv.Key)
		id, _ := strconv.ParseUint(key[strings.LastIndexByte(key, '/')+1:], 16, 64)
		switch {
		case strings.HasPrefix(key, hostedPrefix):
			// A mark counts whatever its value.
			var m mark
			_ = json.Unmarshal(kv.Value, &m)
			v.hosted[id], v.knowsRetention[id] = true, m.KnowsRetention
		case strings.HasPrefix(key, presentPrefix):
			v.present[id] = true
		case key == planKey:
			if v.planRev = kv.ModRevision; json.Unmarshal(kv.Value, &v.plan) != nil || v.plan.Format != planFormat {
				// It still holds the mutex, and is left to the release that wrote it.
				v.plan = plan{}
			}
		}
	}
	return v, nil
}

func (n *Node) membership() pb.ClusterClient { return pb.NewClusterClient(n.Upstream.Own()) }

func advise(err error) error {
	if upstream.Denied(err) {
		return fmt.Errorf("%w: standby changes the membership, for which its user needs the root role", upstream.ErrCredential)
	}
	return err
}

// setPlan replaces the plan that v shows, or deletes it if p is nil. It reports
// false if another node has written it since.
func (n *Node) setPlan(ctx context.Context, v *view, p *plan) (bool, error) {
	op := clientv3.OpDelete(planKey)
	if p != nil {
		p.Format = planFormat
		value, _ := json.Marshal(p) // Strings and numbers cannot fail.
		op = clientv3.OpPut(planKey, string(value))
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	resp, err := n.Upstream.KV().Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(planKey), "=", v.planRev)).Then(op).Commit()
	if err != nil || !resp.Succeeded {
		return false, advise(err)
	}
	if v.plan, v.planRev = (plan{}), 0; p != nil {
		v.plan, v.planRev = *p, resp.Header.Revision
	}
	return true, nil
}

func (v *view) find(match func(*pb.Member) bool) *pb.Member {
	if i := slices.IndexFunc(v.members, match); i >= 0 {
		return v.members[i]
	}
	return nil
}

func (v *view) byID(id uint64) *pb.Member {
	return v.find(func(m *pb.Member) bool { return m.ID == id })
}

func (v *view) byPeerURL(url string) *pb.Member {
	return v.find(func(m *pb.Member) bool { return slices.Contains(m.PeerURLs, url) })
}

func (v *view) voters() []*pb.Member {
	return slices.DeleteFunc(slices.Clone(v.members), func(m *pb.Member) bool { return m.IsLearner })
}

// busy reports whether a change of membership is under way.
func (v *view) busy() bool { return v.planRev != 0 && v.plan.Phase != vacant }

// label names a member, which has no name before its first start.
func label(m *pb.Member) string { return cmp.Or(m.Name, hex(m.ID)) }

// joining is how me, which is in the list, starts for the first time.
func (v *view) joining(me *pb.Member, name string) member.Bootstrap {
	var entries []string
	for _, m := range v.members {
		// etcd matches the entries by URL, and other members' names may clash.
		entry := "peer-" + hex(m.ID)
		if m == me {
			entry = name
		}
		for _, url := range m.PeerURLs {
			entries = append(entries, entry+"="+url)
		}
	}
	return member.Bootstrap{Members: strings.Join(entries, ","), Existing: true}
}
