package standby

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

func viewOf(voters int) *view {
	v := new(view)
	for i := range voters {
		v.members = append(v.members, &pb.Member{ID: uint64(i + 1), Name: fmt.Sprint("m", i)})
	}
	return v
}

func TestANodeIsAdmittedOnlyIfTheLivingAreAQuorumWithoutIt(t *testing.T) {
	for _, c := range []struct {
		voters, down      int
		replace, admitted bool
	}{
		{1, 0, false, true}, {2, 0, false, true}, {3, 0, false, true},
		{3, 1, false, false}, {3, 1, true, true}, {3, 0, true, false},
		{4, 1, false, true}, {5, 1, false, true}, {5, 2, false, false}, {5, 2, true, true},
	} {
		v := viewOf(c.voters)
		var replace *pb.Member
		if c.replace {
			replace = v.members[0]
		}
		if _, err := v.admit("new", "http://new:2380", replace, v.members[:c.down]); c.admitted {
			require.NoError(t, err, "%+v", c)
		} else {
			require.ErrorIs(t, err, ErrRefused, "%+v", c)
		}
	}
}

func TestAVacantSeatIsRememberedThroughAnotherReplacement(t *testing.T) {
	v := viewOf(4)
	v.plan, v.planRev = plan{Phase: vacant, Seats: 5}, 7
	p, err := v.admit("new", "http://new:2380", v.members[0], v.members[:1])
	require.NoError(t, err)
	require.Equal(t, 4, p.Voters)
	require.Equal(t, 5, p.Seats)
}

func TestAMemberJoinsOnlyItsOwnMinorVersionOrTheOneBefore(t *testing.T) {
	for cluster, allowed := range map[string]bool{
		"3.7.0": true, "3.7.12": true, "3.6.5": true, "3.7.0-rc.1": true,
		"3.5.21": false, "3.8.0": false, "4.7.0": false, "": false,
	} {
		require.Equal(t, allowed, checkSkew("3.7.4", cluster) == nil, cluster)
	}
}
