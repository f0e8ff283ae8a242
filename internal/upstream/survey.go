package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// ProxiedKey is in the header of a member list in which one proxy gives another its own address
// for every member. Calls that take turns then do so there.
const ProxiedKey = "caddy-etcd-proxied"

// triesPerMember bounds the connections with which a member is sought at one address.
const triesPerMember = 8

// A Condition is how one member is doing.
type Condition struct {
	// Fault says why it would not serve a read now, or is nil.
	Fault error
	// Status is nil if it gave none.
	Status *pb.StatusResponse
}

// Survey asks all of members at once, and returns their conditions in the same order.
func (u *Upstream) Survey(ctx context.Context, members []*pb.Member) []Condition {
	conditions := make([]Condition, len(members))
	var asking contain.Group
	for i, m := range members {
		asking.Go(func() { conditions[i] = u.conditionOf(ctx, m) })
	}
	asking.Wait()
	return conditions
}

func (u *Upstream) conditionOf(ctx context.Context, m *pb.Member) Condition {
	var fault error
	c, rank := u.currentLead()
	if rank != unusable && u.Origin().Member == m.ID {
		c.locked(func() { fault = c.trouble })
	} else {
		v, err := u.reach(ctx, m, Identity{})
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
func (u *Upstream) Started(ctx context.Context) (members []*pb.Member, proxied bool) {
	var header metadata.MD
	members = u.Members()
	if list, err := pb.NewClusterClient(u.Own()).MemberList(withoutLeader(ctx), &pb.MemberListRequest{}, grpc.Header(&header)); err == nil {
		members = list.Members
	}
	return slices.DeleteFunc(slices.Clone(members), func(m *pb.Member) bool { return len(m.ClientURLs) == 0 }), len(header[ProxiedKey]) > 0
}

// InvokeAt makes a unary call as Callers would, but at m, on a connection of its own.
func (u *Upstream) InvokeAt(ctx context.Context, m *pb.Member, method string, req, resp any, opts ...grpc.CallOption) error {
	return caller{up: u}.invokeAsCaller(ctx, method, req, func(ctx context.Context, key poolKey) error {
		v, err := u.reach(ctx, m, key.identity)
		if err != nil {
			return err
		}
		defer v.Close()
		return v.conn.client.Invoke(ctx, method, req, resp, opts...)
	})
}

// reach returns a proven connection to m, with a certificate for signFor unless that is zero.
// The member need not be healthy: the connection's trouble says so.
func (u *Upstream) reach(ctx context.Context, m *pb.Member, signFor Identity) (*Visit, error) {
	// The caller's token must not go to an address that has yet to prove itself.
	ctx = metadata.NewOutgoingContext(ctx, nil)
	var failure error
	for _, way := range u.waysTo(m) {
		// A balancer may give each connection any member, so each that is met there earns more tries.
		met := map[uint64]bool{}
		for tries := 1; ; tries++ {
			v, member, err := u.try(ctx, way, m, signFor)
			if err == nil {
				return v, nil
			}
			if failure == nil {
				failure = fmt.Errorf("%s: %w", way.endpoint, err)
			}
			if met[member] = true; member == 0 || tries >= triesPerMember*len(met) || ctx.Err() != nil {
				break
			}
		}
	}
	if failure == nil {
		failure = errors.New("it has no address that the proxy may use; add one to endpoints, or turn member_sync on")
	}
	return nil, failure
}

// waysTo returns m's own addresses that may be used, and then the endpoints that are not known to
// be another member's.
func (u *Upstream) waysTo(m *pb.Member) (ways []expectation) {
	u.mu.Lock()
	defer u.mu.Unlock()
	listed := map[Endpoint]bool{}
	for _, member := range append([]*pb.Member{m}, u.Members()...) {
		for _, url := range member.ClientURLs {
			e, err := ParseEndpoint(url, false)
			if err != nil {
				continue
			}
			if way, usable := u.expect(e, []uint64{m.ID}); usable && member == m && !listed[e] {
				ways = append(ways, way)
			}
			listed[e] = true
		}
	}
	for _, e := range u.cfg.Endpoints {
		if !listed[e] {
			ways = append(ways, expectation{endpoint: e, named: true})
		}
	}
	return ways
}

// try makes one connection. If another member of the cluster answers on it, it says which.
func (u *Upstream) try(ctx context.Context, way expectation, m *pb.Member, signFor Identity) (_ *Visit, other uint64, err error) {
	u.mu.Lock()
	files := u.cfg.TLS
	files.signFor = signFor
	c, err := u.open(context.Background(), &address{expectation: way}, files, u.login, wideWindow)
	u.mu.Unlock()
	if err != nil {
		return nil, 0, err
	}
	trouble := plain(c.examineOnce(ctx))
	c.locked(func() {
		switch c.trouble, err = trouble, c.verify(); {
		case err != nil && trouble != nil && (!c.asked || errors.Is(err, errUncompared)):
			err = trouble
		case err == nil && c.who.Member != m.ID:
			other, err = c.who.Member, fmt.Errorf("member %x answers there", c.who.Member)
		}
	})
	v := &Visit{c}
	if err != nil {
		v.Close()
		return nil, other, err
	}
	return v, 0, nil
}

// plain returns a status as an error that has only its message.
func plain(err error) error {
	if err == nil {
		return nil
	}
	return errors.New(status.Convert(err).Message())
}
