package api

import (
	"net/http"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// kindOf says how a method's calls are treated. Those that end a lease or keep it from being lost
// are exempt, as unlocks are: refusing them would leave other clients waiting, or cost a lease.
func kindOf(name string, shape Shape) (kind account.Kind) {
	if shape != Unary {
		kind = account.Lasting | account.Streaming
	}
	switch name {
	case v3lockpb.Lock_Lock_FullMethodName, v3electionpb.Election_Campaign_FullMethodName:
		return account.Lasting
	case pb.Lease_LeaseKeepAlive_FullMethodName, pb.Lease_LeaseRevoke_FullMethodName:
		return kind | account.Exempt
	}
	if strings.HasPrefix(name, healthService) {
		return kind | account.Exempt
	}
	return kind
}

// admit charges a call to its client, and reports whether it may go on. If not, the handler
// is to return err.
func (h *Handler) admit(op *operation, r *http.Request) (ok bool, err error) {
	if op.call.Method() == pb.Auth_Authenticate_FullMethodName {
		if op.client.Name() == account.NameOf(account.User, loginName(op.request)) {
			if !op.client.AwaitRelogin(op.call.Context()) {
				return false, rpctypes.ErrGRPCRequestTooManyRequests
			}
			return true, nil
		}
		// Whoever guesses at another's password does not get to choose whose allowance that takes.
		from := h.opts.Origin(r)
		if name := nameWithoutUser(r, from); name != op.client.Name() {
			op.client = op.client.Reopen(name, from.Entrance)
			h.opts.Named(r, name)
		}
	}
	holdBack, ok := op.client.Admit(op.writes, func() bool { return op.writes && h.unlocks(op.call.Context(), op.message) })
	if ok {
		return true, nil
	}
	call := op.call
	holdBack = wake.Allowance(call.Context(), holdBack)
	switch {
	case holdBack <= 0 || !op.isSmall(): // A large request would keep others from its room.
	case op.method.shape == Duplex:
		// Streams open in turns, and this one must not keep its turn.
		call.Consume(deaf{})
		contain.After(holdBack, func() { call.Abort(rpctypes.ErrGRPCRequestTooManyRequests) })
		return false, nil
	default:
		wake.Sleep(call.Context(), holdBack)
	}
	return false, rpctypes.ErrGRPCRequestTooManyRequests
}

// deaf consumes a stream that is about to be refused.
type deaf struct{}

func (deaf) Receive([]byte) error { return nil }
func (deaf) Drained(bool)         {}
func (deaf) Close(error)          {}

// noteHeat counts the keys that a call writes or, if it writes none, those that it reads.
func (h *Handler) noteHeat(op *operation) {
	for t := range touches(op.message) {
		if writes := t.action != getsKey; writes == op.writes {
			h.cluster.Clients.Heat.Note(t.key, writes, op.client.Name())
		}
	}
}
