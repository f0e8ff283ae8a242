package upstream

import (
	"cmp"
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// ProxiedKey is in the header of a member list in which one proxy gives another its own address
// for every member. Calls that take turns then do so there.
const ProxiedKey = "caddy-etcd-proxied"

// A Condition is how one member is doing.
type Condition struct {
	// Fault says why it would not serve a read now, or is nil.
	Fault error
	// Status is nil if it gave none.
	Status *pb.StatusResponse
}

// Survey asks all of members at once, and returns their conditions in the same order.
func (vs *visits) Survey(ctx context.Context, members []*pb.Member) []Condition {
	conditions := make([]Condition, len(members))
	var asking contain.Group
	for i, m := range members {
		asking.Go(func() { conditions[i] = vs.conditionOf(ctx, m) })
	}
	asking.Wait()
	return conditions
}

func (vs *visits) conditionOf(ctx context.Context, m *pb.Member) Condition {
	var fault error
	c, rank := vs.choice.currentPrimary()
	if rank != unusable && vs.choice.Origin().Member == m.ID {
		c.mu.with(func() { fault = c.trouble })
	} else {
		v, err := vs.reach(ctx, m, Identity{})
		if err != nil {
			return Condition{Fault: err}
		}
		defer v.Close()
		c, fault = v.conn, v.conn.trouble
	}
	ctx, cancel := context.WithTimeout(ctx, questionTimeout)
	defer cancel()
	status, err := askStatus(ctx, c.own)
	if fault == nil && err != nil && !Denied(err) {
		fault = plain(err)
	}
	return Condition{fault, status}
}

// Started returns the members that have client URLs, as the list is now if it can be read, and
// whether that came with ProxiedKey.
func (vs *visits) Started(ctx context.Context) (members []*pb.Member, proxied bool) {
	var header metadata.MD
	members = vs.choice.book.Members()
	if list, err := pb.NewClusterClient(vs.own).MemberList(withoutLeader(ctx), &pb.MemberListRequest{}, grpc.Header(&header)); err == nil {
		members = list.Members
	}
	return slices.DeleteFunc(slices.Clone(members), func(m *pb.Member) bool { return len(m.ClientURLs) == 0 }), len(header[ProxiedKey]) > 0
}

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
func (vs *visits) Roster(ctx context.Context) (Roster, error) {
	roster, err := vs.roster.Get(ctx, 0, vs.takeRoster)
	if err != nil && ctx.Err() != nil {
		err = status.FromContextError(ctx.Err()).Err()
	}
	return roster, err
}

func (vs *visits) takeRoster(ctx context.Context) (roster Roster) {
	ctx, cancel := context.WithTimeout(ctx, rosterWait)
	defer cancel()
	members, proxied := vs.Started(ctx)
	if proxied {
		return Roster{Proxied: true}
	}
	for i, condition := range vs.Survey(ctx, members) {
		roster.Members = append(roster.Members, SurveyedMember{members[i], condition})
	}
	inUse := vs.choice.Origin().Member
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
