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
	}{"a token of its own": {"ours", 0}, "the default token, and a founder lost": {defaultClusterToken, 1}} {
		peers, err := types.NewURLsMap("a=http://a:2380,b=http://b:2380,c=http://c:2380")
		require.NoError(t, err)
		cluster, err := membership.NewClusterFromURLsMap(zap.NewNop(), c.token, peers)
		require.NoError(t, err)
		added := membership.NewMember("d", types.MustNewURLs([]string{"http://d:2380"}), c.token, new(time.Now()))
		var members []*pb.Member
		for _, m := range append(cluster.Members()[c.lost:], added) {
			members = append(members, &pb.Member{ID: uint64(m.ID), Name: m.Name, PeerURLs: m.PeerURLs})
		}

		u := New(zap.NewNop())
		u.Configure(Config{MemberSync: DefaultMemberSync})
		u.takeMembers(nil, members)
		u.takeMembers(nil, members[1:])
		for _, m := range members[1:] {
			require.Equal(t, m.Name != "d", u.isFounder(Origin{Cluster: uint64(cluster.ID()), Member: m.ID}), "%s: %s", name, m.Name)
		}
	}
}
