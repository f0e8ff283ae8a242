package members

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// "etcdctl endpoint health --cluster" lists the members, and then reads the key "health" at each
// one's address. "endpoint status --cluster" calls Status there. All those addresses are the
// proxy's, so it has to answer each call for another member. But other clients make the same calls
// to see whether they are being served, and must not fail for a member that they do not use.
//
// What sets etcdctl apart is how it uses connections. It lists the members on a new one, and hangs
// up. At once it makes another for each call, and those of its reads all stay open until it exits.
// So a member list on a new connection opens a round for its host, and calls that keep to this
// pattern take turns in it, until there has been one for each member. The first turn is an ordinary
// call, and members that are down come last, so a probe that merely happens to follow a list passes.

const (
	// newFor is how long a connection counts as new. It outlasts etcdctl's timeouts.
	newFor = 10 * time.Second
	// turnGap is how long after the list, or after a turn, the next turn's connection may come.
	turnGap = 3 * time.Second
	// hangUpWait is for news that the list's connection has closed, which a call may overtake.
	hangUpWait = 250 * time.Millisecond
	hangUpPoll = 5 * time.Millisecond

	healthKey = "health"
	// turnKey is the metadata in which a proxy passes a turn on to the tier above, which knows the members.
	turnKey = "caddy-etcd-turn"
)

// rounds has the last round of each holder. The zero value is ready.
type rounds struct {
	mu     sync.Mutex
	latest map[turnHolder]*round
}

type round struct {
	lister   *account.Connection
	members  int
	openedAt time.Time

	// The rest is guarded by rounds.mu. The next turn's connection must have come by dueAt.
	dueAt time.Time
	// served has the connection of each turn so far. All were calls of method.
	served []*account.Connection
	method string
}

// open starts a round, if the members were listed on a new connection.
func (rs *rounds) open(holder turnHolder, conn *account.Connection, members int, now time.Time) {
	if now.Sub(conn.FirstCallAt()) > newFor {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.latest == nil || rs.latest[holder] == nil && len(rs.latest) >= maxTurnHolders {
		rs.latest = map[turnHolder]*round{}
	}
	rs.latest[holder] = &round{lister: conn, members: members, openedAt: now, dueAt: now.Add(turnGap)}
}

// take returns a call's round, or nil, and its turn, counted from 0. A turn must be given to end.
func (rs *rounds) take(holder turnHolder, conn *account.Connection, method string, now time.Time) (_ *round, turn int) {
	cameAt := conn.FirstCallAt()
	if now.Sub(cameAt) > newFor {
		return nil, 0
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r := rs.latest[holder]
	if r == nil || !r.awaits(conn, cameAt, method) {
		return nil, 0
	}
	r.served, r.method, r.dueAt = append(r.served, conn), method, now.Add(newFor)
	if len(r.served) >= r.members {
		delete(rs.latest, holder)
	}
	return r, len(r.served) - 1
}

// awaits reports whether etcdctl would make this call next.
func (r *round) awaits(conn *account.Connection, cameAt time.Time, method string) bool {
	switch {
	case !cameAt.After(r.openedAt), cameAt.After(r.dueAt), slices.Contains(r.served, conn):
		return false
	case len(r.served) == 0:
		return true
	case method == pb.KV_Range_FullMethodName && r.served[0].Closed():
		return false
	}
	return method == r.method
}

func (rs *rounds) end(r *round, now time.Time) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r.dueAt = now.Add(turnGap)
}

// listerHungUp is false of a client that goes on with the connection on which it listed the members.
func (r *round) listerHungUp(ctx context.Context) bool {
	ctx, cancel := wake.Briefly(ctx, hangUpWait)
	defer cancel()
	for !r.lister.Closed() {
		if !wake.Sleep(ctx, hangUpPoll) {
			return false
		}
	}
	return true
}

// roundConnection returns nil if a call cannot be etcdctl's own.
func roundConnection(c *call.Call) *account.Connection {
	if !rpc.IsGRPC(c.HTTP) || fromLowerTier(c) {
		return nil
	}
	return c.Caller.Connection
}

// Rounds answers each of etcdctl's checks as the member whose turn it is would.
type Rounds struct {
	Upstream Upstream
	History  *History
}

// Concerns takes the two methods by which etcdctl checks a member.
func (Rounds) Concerns(m *call.Method) bool {
	return m.Path == pb.KV_Range_FullMethodName || m.Path == pb.Maintenance_Status_FullMethodName
}

// Handle passes on as they are the calls that have no turn.
func (s Rounds) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	turn := s.turnOf(ctx, c)
	if turn == 0 {
		return next(ctx, c)
	}
	roster, err := s.Upstream.Roster(ctx)
	if err != nil {
		return nil, err
	}
	c.ForEtcd = true
	if roster.Proxied {
		c.Stream.Metadata()[turnKey] = []string{strconv.Itoa(turn)}
	}
	if turn >= len(roster.Members) {
		return next(ctx, c)
	}
	member := roster.Members[turn]
	// A learner, or a member with no leader, fails reads and still gives its status.
	if c.Is(pb.Maintenance_Status_FullMethodName) && (member.Fault == nil || member.Status != nil) {
		return askMember(ctx, c, member.Member, next)
	}
	if member.Fault != nil {
		return nil, errFailedTurn(member.Member, member.Fault)
	}
	return next(ctx, c)
}

// turnOf returns 0 for an ordinary call.
func (s Rounds) turnOf(ctx context.Context, c *call.Call) int {
	if passed := c.Stream.Metadata()[turnKey]; len(passed) > 0 {
		turn, _ := strconv.Atoi(passed[0]) // Anything else is no turn.
		return max(0, turn)
	}
	read, isRead := c.Message.(*pb.RangeRequest)
	if isRead && (len(read.RangeEnd) > 0 || string(c.Namespace.Strip(read.Key)) != healthKey) {
		return 0
	}
	conn, rounds := roundConnection(c), &s.History.rounds
	if conn == nil {
		return 0
	}
	round, turn := rounds.take(holderOf(c, ""), conn, c.Method.Path, time.Now())
	if round == nil {
		return 0
	}
	c.Stream.Defer(func(*status.Status) { rounds.end(round, time.Now()) })
	if turn == 0 || !round.listerHungUp(ctx) {
		return 0
	}
	return turn
}
