package upstream

import (
	"cmp"
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"
)

// rosterWait is within the 5 s that etcdctl gives a call.
const rosterWait = 3 * time.Second

// A Roster is the members that have started, and how they are now. It must not be changed.
type Roster struct {
	// Members has the one in use first, and those that are not healthy last.
	Members []SurveyedMember
	// Proxied is whether another proxy stands in for the members. Members is then empty.
	Proxied bool
}

// A SurveyedMember is a member and its condition.
type SurveyedMember struct {
	*pb.Member
	Condition
}

// Roster asks every member. Callers that come together share the answers.
func (u *Upstream) Roster(ctx context.Context) (Roster, error) {
	roster, err := u.roster.Get(ctx, 0, u.takeRoster)
	if err != nil && ctx.Err() != nil {
		err = status.FromContextError(ctx.Err()).Err()
	}
	return roster, err
}

func (u *Upstream) takeRoster(ctx context.Context) (roster Roster) {
	ctx, cancel := context.WithTimeout(ctx, rosterWait)
	defer cancel()
	members, proxied := u.Started(ctx)
	if proxied {
		return Roster{Proxied: true}
	}
	for i, condition := range u.Survey(ctx, members) {
		roster.Members = append(roster.Members, SurveyedMember{members[i], condition})
	}
	inUse := u.Origin().Member
	place := func(m SurveyedMember) int {
		switch {
		case m.ID == inUse:
			return 0
		case m.Fault == nil:
			return 1
		}
		return 2
	}
	slices.SortStableFunc(roster.Members, func(a, b SurveyedMember) int { return cmp.Compare(place(a), place(b)) })
	return roster
}
