package api

import (
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// "etcdctl endpoint health --cluster" lists the members, and then reads the key "health" at each
// one's address. "endpoint status --cluster" calls Status there. All those addresses are the
// proxy's, so it has to answer each call for another member. But other clients make the same calls
// to see whether they are being served, and must not fail for a member that they do not use.
//
// What sets etcdctl apart is that it makes a new connection for each call. So a member list on a
// new connection opens a round for its host. The first such call on each connection that is newer
// still takes a turn in that round, until there has been one for each member. The first turn is an
// ordinary call, and members that are down come last, so a probe that merely happens to follow a
// list passes.

const (
	// roundWait is how long a round waits for its next turn. It outlasts etcdctl's timeouts.
	roundWait = 10 * time.Second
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
	openedAt, expiresAt time.Time
	members             int
	// served has the connection of each turn so far.
	served []*account.Connection
}

// open starts a round, if the members were listed on a new connection.
func (rs *rounds) open(holder turnHolder, conn *account.Connection, members int, now time.Time) {
	if now.Sub(conn.FirstCallAt()) > roundWait {
		return
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.latest == nil || rs.latest[holder] == nil && len(rs.latest) >= maxTurnHolders {
		rs.latest = map[turnHolder]*round{}
	}
	rs.latest[holder] = &round{openedAt: now, expiresAt: now.Add(roundWait), members: members}
}

// take returns a call's turn, counted from 0. A call that is in no round is like a first turn.
func (rs *rounds) take(holder turnHolder, conn *account.Connection, now time.Time) (turn int) {
	firstCallAt := conn.FirstCallAt()
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r := rs.latest[holder]
	if r == nil || now.After(r.expiresAt) {
		return 0
	}
	if !firstCallAt.After(r.openedAt) || slices.Contains(r.served, conn) {
		return 0
	}
	r.served, r.expiresAt = append(r.served, conn), now.Add(roundWait)
	if len(r.served) >= r.members {
		delete(rs.latest, holder)
	}
	return len(r.served) - 1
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
	if conn := h.roundConnection(op, r); conn != nil {
		return allRounds.take(h.turnHolder(r, ""), conn, time.Now())
	}
	return 0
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
