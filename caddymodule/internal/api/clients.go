package api

import (
	"bytes"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// kindOf says how a method's calls are treated. Those that let go of something, or keep it from
// being lost, are exempt: refusing them would leave other clients waiting, or cost a lease.
func kindOf(name string, shape Shape) (kind account.Kind) {
	if shape != Unary {
		kind = account.Lasting | account.Streaming
	}
	switch name {
	case v3lockpb.Lock_Lock_FullMethodName, v3electionpb.Election_Campaign_FullMethodName:
		return account.Lasting
	case pb.Lease_LeaseKeepAlive_FullMethodName, pb.Lease_LeaseRevoke_FullMethodName,
		v3lockpb.Lock_Unlock_FullMethodName, v3electionpb.Election_Resign_FullMethodName:
		return kind | account.Exempt
	}
	if strings.HasPrefix(name, healthService) {
		return kind | account.Exempt
	}
	return kind
}

// unlocks reports whether a request is how clientv3 unlocks or resigns: it only deletes one key,
// which ends in the ID of a lease that is in use.
func (h *Handler) unlocks(req proto.Message) bool {
	found := false
	for t := range touches(req) {
		if found || t.action != deletesKey || len(t.end) > 0 {
			return false
		}
		id, err := strconv.ParseInt(string(t.key[bytes.LastIndexByte(t.key, '/')+1:]), 16, 64)
		if found = err == nil && h.cluster.Leases.InUse(id); !found {
			return false
		}
	}
	return found
}

// admit charges a call to its client, and reports whether it may go on. If not, the handler
// is to return err.
func (h *Handler) admit(op *operation) (ok bool, err error) {
	if op.writes && h.unlocks(op.message) {
		op.client.Exempt()
	}
	holdBack, ok := op.client.Admit(op.writes)
	if ok {
		return true, nil
	}
	call := op.call
	holdBack = wake.Allowance(call.Context(), holdBack)
	switch {
	case holdBack <= 0 || len(op.request) > budget.Small: // A large request would keep others from its room.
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
