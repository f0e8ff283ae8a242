package upstream

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
)

var errNoOtherLeader = errors.New("the member in use leads, or its leader is not listed")

// VisitLeader returns a proven connection to the leader. It fails if that is the member in use, and
// with rpctypes.ErrNoLeader during an election.
func (u *Upstream) VisitLeader(ctx context.Context) (*Visit, error) {
	status, err := u.promptStatus(ctx)
	if err != nil {
		return nil, err
	}
	if status.Leader == 0 {
		return nil, rpctypes.ErrNoLeader
	}
	members := u.Members()
	i := slices.IndexFunc(members, func(m *pb.Member) bool { return m.ID == status.Leader })
	if i < 0 || status.Leader == status.Header.GetMemberId() {
		return nil, errNoOtherLeader
	}
	return u.reach(ctx, members[i], Identity{})
}

// MayVisit reports whether the credential's calls can go to another member than its other calls.
// A simple token lasts only on a member that sees it in use, and an identity is checked where its
// other calls go.
func (c Credential) MayVisit() bool { return c == Credential{} || c.HasJWT() }

// Callers is Upstream.Callers at the visited member, for a credential that MayVisit.
func (v *Visit) Callers() grpc.ClientConnInterface { return v.conn.client }
