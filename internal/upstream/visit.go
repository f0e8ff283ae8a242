package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/recent"
)

// triesPerMember bounds the connections with which a member is sought at one address.
const triesPerMember = 8

// visits connects to chosen members. Such a connection proves itself like any other, but is probed
// only once, is in no pool, and has no say in which member is used. Whoever opens one closes it.
type visits struct {
	choice  *choice
	facts   *facts
	callers *callers
	own     grpc.ClientConnInterface
	roster  recent.Answer[Roster]
}

// A Visit is a connection to one chosen member, apart from those that carry calls.
type Visit struct{ conn *conn }

// Own makes calls with the proxy's own credential. They require a leader.
func (v *Visit) Own() grpc.ClientConnInterface { return v.conn.own }

// Close ends the visit.
func (v *Visit) Close() {
	v.conn.giveUp(errUnneeded)
	_ = v.conn.client.Close()
}

// Visit connects to m, if that proves itself and has a quorum behind it. It logs in afresh.
func (vs *visits) Visit(ctx context.Context, m *pb.Member) (*Visit, error) {
	failure, own := errors.New("the member has no address that the proxy may use"), vs.choice.logins.own.Load()
	for _, way := range vs.choice.book.advertised(m, own.user != "") {
		v, _, err := vs.try(ctx, way, m.ID, Identity{}, &login{user: own.user, password: own.password})
		if err == nil {
			if v.conn.trouble == nil {
				return v, nil
			}
			v.Close()
			err = v.conn.trouble
		}
		failure = fmt.Errorf("%s: %w", way.endpoint, err)
	}
	return nil, failure
}

// Serves reports whether m may be alive: whether a member of this cluster answers at
// one of its addresses, with a quorum behind it. It sends no password.
func (vs *visits) Serves(ctx context.Context, m *pb.Member) bool {
	return slices.ContainsFunc(vs.choice.book.advertised(m, false), func(way expectation) bool {
		v, err := vs.open(ctx, way, Identity{}, new(login))
		if err != nil {
			return false
		}
		v.Close()
		cluster := v.conn.who.Cluster
		return v.conn.trouble == nil && (cluster == 0 || cluster == vs.choice.Origin().Cluster)
	})
}

var errNoOtherLeader = errors.New("the member in use leads, or its leader is not listed")

// VisitLeader returns a proven connection to the leader. It fails if that is the member in use, and
// with rpctypes.ErrNoLeader during an election.
func (vs *visits) VisitLeader(ctx context.Context) (*Visit, error) {
	status, err := vs.facts.promptStatus(ctx)
	if err != nil {
		return nil, err
	}
	if status.Leader == 0 {
		return nil, rpctypes.ErrNoLeader
	}
	members := vs.choice.book.Members()
	i := slices.IndexFunc(members, func(m *pb.Member) bool { return m.ID == status.Leader })
	if i < 0 || status.Leader == status.Header.GetMemberId() {
		return nil, errNoOtherLeader
	}
	return vs.reach(ctx, members[i], Identity{})
}

// MayVisit reports whether the credential's calls can go to another member than its other calls.
// A simple token lasts only on a member that sees it in use, and an identity is checked where its
// other calls go.
func (c Credential) MayVisit() bool { return c == Credential{} || c.HasJWT() }

// Callers is Upstream.Callers at the visited member, for a credential that MayVisit.
func (v *Visit) Callers() grpc.ClientConnInterface { return v.conn.client }

// InvokeAt makes a unary call as Callers would, but at m, on a connection of its own.
func (vs *visits) InvokeAt(ctx context.Context, m *pb.Member, method string, req, resp any, opts ...grpc.CallOption) error {
	return vs.callers.invokeOn(ctx, method, req, func(ctx context.Context, key poolKey) error {
		v, err := vs.reach(ctx, m, key.identity)
		if err != nil {
			return err
		}
		defer v.Close()
		return v.conn.client.Invoke(ctx, method, req, resp, opts...)
	})
}

// reach returns a proven connection to m, with a certificate for signFor unless that is zero.
// The member need not be healthy: the connection's trouble says so.
func (vs *visits) reach(ctx context.Context, m *pb.Member, signFor Identity) (*Visit, error) {
	// The caller's token must not go to an address that has yet to prove itself.
	ctx = metadata.NewOutgoingContext(ctx, nil)
	var failure error
	for _, way := range vs.choice.book.waysTo(m) {
		// A balancer may give each connection any member, so each that is met there earns more tries.
		met := map[uint64]bool{}
		for tries := 1; ; tries++ {
			v, member, err := vs.try(ctx, way, m.ID, signFor, vs.choice.logins.own.Load())
			if err == nil {
				return v, nil
			}
			if failure == nil {
				failure = fmt.Errorf("%s: %w", way.endpoint, err)
			}
			met[member] = true
			if member == 0 || tries >= triesPerMember*len(met) || ctx.Err() != nil {
				break
			}
		}
	}
	if failure == nil {
		failure = errors.New("it has no address that the proxy may use; add one to endpoints, or turn member_sync on")
	}
	return nil, failure
}

// try makes one connection to a member. If another of the cluster answers on it, it says which.
func (vs *visits) try(ctx context.Context, way expectation, member uint64, signFor Identity, own *login) (_ *Visit, other uint64, _ error) {
	v, err := vs.open(ctx, way, signFor, own)
	if err != nil {
		return nil, 0, err
	}
	c := v.conn
	c.mu.with(func() { err = c.verify() })
	switch {
	case err == nil && c.who.Member == member:
		return v, 0, nil
	case err == nil:
		other, err = c.who.Member, fmt.Errorf("member %x answers there", c.who.Member)
	case c.trouble != nil && (!c.asked || errors.Is(err, errUncompared)):
		err = c.trouble
	}
	v.Close()
	return nil, other, err
}

// open makes one connection and one probe, which must not be late. Its outcome is the connection's trouble.
func (vs *visits) open(ctx context.Context, way expectation, signFor Identity, own *login) (_ *Visit, err error) {
	var c *conn
	vs.choice.mu.with(func() {
		c, err = vs.choice.open(context.Background(), &address{expectation: way}, signFor, own, wideWindow)
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, lateTicks*tick)
	defer cancel()
	c.trouble = plain(c.probe(ctx))
	return &Visit{c}, nil
}

// plain returns a status as an error that has only its message.
func plain(err error) error {
	if err == nil {
		return nil
	}
	return errors.New(status.Convert(err).Message())
}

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
