package api

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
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

// allRounds belongs to the process, so that a reload does not end a round.
var allRounds rounds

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
func (h *Handler) roundConnection(op *operation, r *http.Request) *account.Connection {
	if !rpc.IsGRPC(r) || len(op.call.Metadata()[upstream.ViaKey]) > 0 {
		return nil
	}
	return h.opts.Origin(r).Connection
}

func (h *Handler) openRound(op *operation, r *http.Request, members int) {
	if conn := h.roundConnection(op, r); conn != nil {
		allRounds.open(h.turnHolder(r, ""), conn, members, time.Now())
	}
}

// turnInRound returns 0 for an ordinary call.
func (h *Handler) turnInRound(op *operation, r *http.Request) int {
	isRead := op.call.Method() == pb.KV_Range_FullMethodName
	if !isRead && op.call.Method() != pb.Maintenance_Status_FullMethodName {
		return 0
	}
	if passed := op.call.Metadata()[turnKey]; len(passed) > 0 {
		turn, _ := strconv.Atoi(passed[0]) // Anything else is no turn.
		return max(0, turn)
	}
	if isRead && !h.readsHealthKey(op) {
		return 0
	}
	conn := h.roundConnection(op, r)
	if conn == nil {
		return 0
	}
	round, turn := allRounds.take(h.turnHolder(r, ""), conn, op.call.Method(), time.Now())
	if round == nil {
		return 0
	}
	op.call.Defer(func(*status.Status) { allRounds.end(round, time.Now()) })
	if turn == 0 || !round.listerHungUp(op.call.Context()) {
		return 0
	}
	return turn
}

func (h *Handler) readsHealthKey(op *operation) bool {
	read, _ := op.message.(*pb.RangeRequest)
	key, prefix := read.GetKey(), len(h.opts.Namespace)
	return len(read.GetRangeEnd()) == 0 && len(key) == prefix+len(healthKey) && string(key[prefix:]) == healthKey
}

// forwardInRound answers a call as the member whose turn it is would.
func (h *Handler) forwardInRound(op *operation, turn int) error {
	roster, err := h.cluster.Upstream.Roster(op.call.Context())
	if err != nil {
		return err
	}
	if roster.Proxied {
		op.call.Metadata()[turnKey] = []string{strconv.Itoa(turn)}
	}
	if turn >= len(roster.Members) {
		return h.forward(op, h.filterFor(op))
	}
	member := roster.Members[turn]
	switch {
	case member.Fault != nil && member.Status == nil:
		return errFailedTurn(member.Member, member.Fault)
	case op.call.Method() == pb.Maintenance_Status_FullMethodName:
		// A learner, or a member with no leader, fails reads and still gives its status.
		return h.forwardTo(op, member.Member)
	case member.Fault != nil:
		return errFailedTurn(member.Member, member.Fault)
	}
	return h.forward(op, h.filterFor(op))
}
