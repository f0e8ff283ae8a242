package api

import (
	"net"
	"net/http"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// "etcdctl defrag --cluster" makes one call for each member in the list, and the list gives every
// member the proxy's address. So such calls take turns: of any N in a row from one host, each of
// the N members gets one.

const (
	// maxTurnHolders bounds the hosts whose turns are remembered.
	maxTurnHolders = 4096
	// maxTurnCalls bounds the calls in progress, each of which has a connection to etcd.
	maxTurnCalls = 16
)

var errTooManyTurns = status.Errorf(codes.ResourceExhausted, "etcd_proxy: %d calls of Defragment, Hash and HashKV are in progress already", maxTurnCalls)

func takesTurns(method string) bool {
	return method == pb.Maintenance_Defragment_FullMethodName || method == pb.Maintenance_Hash_FullMethodName || method == pb.Maintenance_HashKV_FullMethodName
}

type turnHolder struct {
	cluster      uint64
	host, method string
}

// allTurns belongs to the process, so that a reload does not start a round again.
var allTurns turns

// turns counts the calls of each holder. The zero value is ready.
type turns struct {
	mu         sync.Mutex
	taken      map[turnHolder]uint
	inProgress int
}

// take starts a call, which must be finished if ok.
func (t *turns) take(holder turnHolder) (turn uint, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.inProgress >= maxTurnCalls {
		return 0, false
	}
	if _, known := t.taken[holder]; t.taken == nil || !known && len(t.taken) >= maxTurnHolders {
		t.taken = map[turnHolder]uint{}
	}
	t.inProgress++
	t.taken[holder]++
	return t.taken[holder] - 1, true
}

// finish gives the turn back if the call does not count.
func (t *turns) finish(holder turnHolder, counts bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.inProgress--; !counts && t.taken[holder] > 0 {
		t.taken[holder]--
	}
}

func (h *Handler) forwardInTurn(op *operation, r *http.Request) error {
	call, m := op.call, op.method
	members, proxied := h.cluster.Upstream.Started(call.Context())
	if proxied || len(members) < 2 {
		return h.forward(op, nil)
	}

	host, _, _ := net.SplitHostPort(r.RemoteAddr)
	holder := turnHolder{h.cluster.Upstream.Origin().Cluster, host, m.name}
	turn, ok := allTurns.take(holder)
	if !ok {
		return errTooManyTurns
	}
	var err error
	// A client whose token has expired logs in and asks again.
	defer func() { allTurns.finish(holder, !upstream.Denied(err)) }()

	member := members[turn%uint(len(members))]
	var response mem.BufferSlice
	err = h.cluster.Upstream.InvokeAt(upstream.OnBehalf(call.Context(), call.Metadata()), member, call.Method(), op.request, &response,
		asBytes, grpc.Header(&call.Header), grpc.Trailer(&call.Trailer))
	if st, fromEtcd := status.FromError(err); !fromEtcd || st.Code() == codes.Unavailable {
		// After Unavailable, clientv3 would try again, and report the next member's success as this one's.
		return status.Errorf(codes.FailedPrecondition, "etcd_proxy: it is the turn of member %q (%x), which failed: %s", member.Name, member.ID, st.Message())
	} else if err != nil {
		return err
	}
	h.opts.Log.Info("a member has had its turn", zap.String("method", m.name), zap.String("member", member.Name))
	fw := &forwarding{operation: op, room: h.roomFor(op)}
	defer fw.room.leave()
	return h.relay(fw, response)
}
