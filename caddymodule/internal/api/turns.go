package api

import (
	"errors"
	"net"
	"net/http"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"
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

var errTooManyTurns = status.Errorf(codes.ResourceExhausted, "etcd_proxy: %d calls that take turns among the members are in progress already", maxTurnCalls)

var turnCalls = semaphore.NewWeighted(maxTurnCalls)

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
	mu    sync.Mutex
	taken map[turnHolder]uint
}

func (t *turns) take(holder turnHolder) (turn uint) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, known := t.taken[holder]; t.taken == nil || !known && len(t.taken) >= maxTurnHolders {
		t.taken = map[turnHolder]uint{}
	}
	t.taken[holder]++
	return t.taken[holder] - 1
}

// giveBack is for a call that does not count.
func (t *turns) giveBack(holder turnHolder) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.taken[holder] > 0 {
		t.taken[holder]--
	}
}

func (h *Handler) turnHolder(r *http.Request, method string) turnHolder {
	host, _, _ := net.SplitHostPort(r.RemoteAddr)
	return turnHolder{h.cluster.Upstream.Origin().Cluster, host, method}
}

func (h *Handler) forwardInTurn(op *operation, r *http.Request) error {
	members, proxied := h.cluster.Upstream.Started(op.call.Context())
	if proxied || len(members) < 2 {
		return h.forward(op, nil)
	}
	holder := h.turnHolder(r, op.method.name)
	member := members[allTurns.take(holder)%uint(len(members))]
	err := h.forwardTo(op, member)
	if err == nil {
		h.opts.Log.Info("a member has had its turn", zap.String("method", op.method.name), zap.String("member", member.Name))
	} else if upstream.Denied(err) || errors.Is(err, errTooManyTurns) {
		// A client whose token has expired logs in and asks again.
		allTurns.giveBack(holder)
	}
	return err
}

// forwardTo passes a unary call to one member.
func (h *Handler) forwardTo(op *operation, member *pb.Member) error {
	if !turnCalls.TryAcquire(1) {
		return errTooManyTurns
	}
	defer turnCalls.Release(1)
	call := op.call
	var response mem.BufferSlice
	err := h.cluster.Upstream.InvokeAt(upstream.OnBehalf(call.Context(), call.Metadata()), member, call.Method(), op.request, &response,
		asBytes, grpc.Header(&call.Header), grpc.Trailer(&call.Trailer))
	if st, fromEtcd := status.FromError(err); !fromEtcd || st.Code() == codes.Unavailable {
		return errFailedTurn(member, err)
	} else if err != nil {
		return err
	}
	fw := &forwarding{operation: op, room: h.roomFor(op)}
	defer fw.room.leave()
	return h.relay(fw, response)
}

// errFailedTurn is not Unavailable, after which clientv3 would try again, and report the next
// member's success as this one's. The caller has not been checked yet, so it is not given a cause of
// the proxy's own, which may hold the member's address.
func errFailedTurn(member *pb.Member, cause error) error {
	detail := askOperator
	st, fromEtcd := status.FromError(cause)
	if fromEtcd {
		detail = ": " + st.Message()
	}
	return status.Errorf(codes.FailedPrecondition, "etcd_proxy: it is the turn of member %q (%x), which failed%s", member.Name, member.ID, detail)
}
