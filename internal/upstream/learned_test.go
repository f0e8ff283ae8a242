package upstream

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.uber.org/zap"
)

func TestFoundersAreToldFromMembersThatWereAddedLater(t *testing.T) {
	for name, c := range map[string]struct {
		token string
		// lost is how many founders had gone before the first list.
		lost int
		// inDoubt is whether a member that was added before the first list must pass for a founder.
		inDoubt bool
	}{
		"a token of its own":                     {token: "ours"},
		"the default token, and a founder lost":  {token: defaultClusterToken, lost: 1},
		"a token of its own, and a founder lost": {token: "ours", lost: 1, inDoubt: true},
	} {
		peers, err := types.NewURLsMap("a=http://a:2380,b=http://b:2380,c=http://c:2380")
		require.NoError(t, err)
		cluster, err := membership.NewClusterFromURLsMap(zap.NewNop(), c.token, peers)
		require.NoError(t, err)
		listed := cluster.Members()[c.lost:]
		for _, added := range []string{"before", "after"} {
			listed = append(listed, membership.NewMember(added, types.MustNewURLs([]string{"http://" + added + ":2380"}), c.token, new(time.Now())))
		}
		var members []*pb.Member
		for _, m := range listed {
			members = append(members, &pb.Member{ID: uint64(m.ID), Name: m.Name, PeerURLs: m.PeerURLs})
		}

		u := New(zap.NewNop())
		u.Configure(Config{MemberSync: DefaultMemberSync})
		u.takeMembers(members[:len(members)-1])
		u.takeMembers(members[1:])
		for _, m := range members[1:] {
			want := m.Name != "after" && (m.Name != "before" || c.inDoubt)
			require.Equal(t, want, u.mayBeFounder(Origin{Cluster: uint64(cluster.ID()), Member: m.ID}), "%s: %s", name, m.Name)
		}
	}
}
