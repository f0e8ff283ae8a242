package upstream

import (
	"context"
	"errors"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

var errNoOtherLeader = errors.New("the member in use leads, or knows of no leader")

// VisitLeader returns a proven connection to the leader, and the term in which it leads. It fails
// if that is the member in use.
func (u *Upstream) VisitLeader(ctx context.Context) (_ *Visit, term uint64, _ error) {
	lead, rank := u.currentLead()
	if rank == unusable {
		return nil, 0, ErrUnreachable
	}
	status, err := lead.status(ctx)
	if err != nil {
		return nil, 0, err
	}
	members := u.Members()
	i := slices.IndexFunc(members, func(m *pb.Member) bool { return m.ID == status.Leader })
	if i < 0 || status.Leader == status.Header.GetMemberId() {
		return nil, 0, errNoOtherLeader
	}
	visit, err := u.reach(ctx, members[i], Identity{})
	return visit, status.RaftTerm, err
}

// MayVisit reports whether the credential's calls can go to another member than its other calls.
// A simple token lasts only on a member that sees it in use, and an identity is checked where its
// other calls go.
func (c Credential) MayVisit() bool { return c == Credential{} || c.HasJWT() }

// Callers is Upstream.Callers at the visited member, for a credential that MayVisit.
func (v *Visit) Callers() grpc.ClientConnInterface { return v.conn.client }
