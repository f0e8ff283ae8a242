package members

import (
	"context"
	"errors"
	"net"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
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

type turnHolder struct{ host, method string }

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

func holderOf(c *call.Call, method string) turnHolder {
	host, _, _ := net.SplitHostPort(c.HTTP.RemoteAddr)
	return turnHolder{host, method}
}

// Turns sends each call that is about one member to the next.
type Turns struct {
	Upstream Upstream
	History  *History
	Log      *zap.Logger
}

// Concerns takes the Local methods.
func (Turns) Concerns(m *call.Method) bool { return m.Has(call.Local) }

// Handle leaves the choice to an upper tier, if there is one.
func (s Turns) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if c.AsksOnlyPermission() {
		return next(ctx, c)
	}
	members, proxied := s.Upstream.Started(ctx)
	if proxied || len(members) < 2 {
		return next(ctx, c)
	}
	holder := holderOf(c, c.Method.Name)
	member := members[s.History.turns.take(holder)%uint(len(members))]
	reply, err := askMember(ctx, c, member, next)
	if err == nil {
		s.Log.Info("a member has had its turn", zap.String("method", c.Method.Name), zap.String("member", member.Name))
	} else if upstream.Denied(err) || errors.Is(err, errTooManyTurns) {
		// A client whose token has expired logs in and asks again.
		s.History.turns.giveBack(holder)
	}
	return reply, err
}

func askMember(ctx context.Context, c *call.Call, member *pb.Member, next call.Handler) (*call.Reply, error) {
	if !turnCalls.TryAcquire(1) {
		return nil, errTooManyTurns
	}
	defer turnCalls.Release(1)
	c.Member = member
	reply, err := next(ctx, c)
	if st, fromEtcd := status.FromError(err); !fromEtcd || st.Code() == codes.Unavailable {
		return nil, errFailedTurn(member, err)
	}
	return reply, err
}

// errFailedTurn is not Unavailable, after which clientv3 would try again, and report the next
// member's success as this one's. The caller has not been checked yet, so it is not given a cause of
// the proxy's own, which may hold the member's address.
func errFailedTurn(member *pb.Member, cause error) error {
	detail := call.AskOperator
	st, fromEtcd := status.FromError(cause)
	if fromEtcd {
		detail = ": " + st.Message()
	}
	return status.Errorf(codes.FailedPrecondition, "etcd_proxy: it is the turn of member %q (%x), which failed%s", member.Name, member.ID, detail)
}
