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
// A simple token lasts only on a member that sees it in use, and an issuer's name is in its connections.
func (c Credential) MayVisit() bool { return c == Credential{} || c.HasJWT() || c.LogsIn() }

// NewStream opens a stream as Callers would, for a credential that MayVisit.
func (v *Visit) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return caller{up: v.conn.up}.streamAsCaller(ctx, desc, method, func(ctx context.Context, _ poolKey) (grpc.ClientStream, error) {
		return v.conn.client.NewStream(ctx, desc, method, opts...)
	})
}

// Invoke is NewStream for a unary call.
func (v *Visit) Invoke(ctx context.Context, method string, req, resp any, opts ...grpc.CallOption) error {
	return caller{up: v.conn.up}.invokeAsCaller(ctx, method, req, func(ctx context.Context, _ poolKey) error {
		return v.conn.client.Invoke(ctx, method, req, resp, opts...)
	})
}
