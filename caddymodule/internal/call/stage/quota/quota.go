// Package quota bounds the live keys and values of a namespace.
package quota

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// Stage bounds the live keys and values of a namespace.
//
// The mirror knows their size, but hears of a write only after etcd has made it. So each write
// reserves what it may add, until the mirror has its revision. A write that fits beside all
// reservations waits for nothing. One that does not is judged again when the mirror has caught up,
// and for a moment whenever a reservation is settled, if only those are in its way.
type Stage struct {
	Mirror *mirror.Mirror
	Prefix string
	Limit  int64
	// Try asks etcd whether a caller may read a range.
	Try func(ctx context.Context, who upstream.Credential, key, end []byte) error

	settled wake.Signal

	// mu guards the rest.
	mu sync.Mutex
	// reserved is for the writes that are under way, and for those in written.
	reserved int64
	// written are the reservations that wait for the mirror, in about the order of their revisions.
	written []reservation
}

type reservation struct{ bytes, revision int64 }

// settleWait bounds the wait for other writes' reservations.
const settleWait = time.Second

var (
	errReserved = errors.New("the room is reserved")
	errNoUsage  = status.Error(codes.Unavailable, "etcd_proxy: the quota cannot be checked until the mirror is ready")
)

// reserve returns the bytes that it has set aside for a request. They must be settled.
func (q *Stage) reserve(ctx context.Context, req proto.Message) (int64, error) {
	if growth(req, func([]byte) int64 { return 0 }) == 0 {
		return 0, nil
	}
	if store, err := q.Mirror.Store(); err == nil {
		if bytes, err := q.try(ctx, store, req); err == nil {
			return bytes, nil
		}
	}
	patience, cancel := wake.Briefly(ctx, settleWait)
	defer cancel()
	for {
		settled := q.settled.Next()
		store, err := q.Mirror.Latest(ctx)
		if err != nil {
			return 0, errNoUsage
		}
		bytes, err := q.try(ctx, store, req)
		if !errors.Is(err, errReserved) {
			return bytes, err
		}
		select {
		case <-settled:
		case <-patience.Done():
			return 0, rpctypes.ErrGRPCNoSpace
		}
	}
}

func (q *Stage) try(ctx context.Context, store *mirror.Store, req proto.Message) (int64, error) {
	keys, err := store.Catalog(ctx, q.Prefix)
	if err != nil {
		return 0, errNoUsage
	}
	bytes := growth(req, keys.SizeOf)
	q.mu.Lock()
	defer q.mu.Unlock()
	// A revision above the floor is of a history that has been replaced.
	mirrored, floor := store.Rev(), q.Mirror.Floor()
	for len(q.written) > 0 && (q.written[0].revision <= mirrored || q.written[0].revision > floor) {
		q.reserved, q.written = q.reserved-q.written[0].bytes, q.written[1:]
	}
	switch free := q.Limit - keys.Bytes(); {
	case bytes > 0 && bytes > free:
		return 0, rpctypes.ErrGRPCNoSpace
	case bytes > 0 && bytes > free-q.reserved:
		return 0, errReserved
	}
	q.reserved += bytes
	return bytes, nil
}

// settle takes the revision in etcd's reply, or 0 if there was none.
func (q *Stage) settle(r reservation) {
	defer q.settled.Broadcast()
	q.mu.Lock()
	defer q.mu.Unlock()
	if r.revision == 0 || r.bytes == 0 {
		q.reserved -= r.bytes
	} else {
		q.written = append(q.written, r)
	}
}

// Concerns takes the methods that can store keys.
func (*Stage) Concerns(m *call.Method) bool { return m.Has(call.TakesLease) && m.Shape == call.Unary }

// Handle refuses with etcd's own "database space exceeded".
func (q *Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	reserved, err := q.reserve(ctx, c.Message)
	if errors.Is(err, rpctypes.ErrGRPCNoSpace) {
		c.Account.RefuseForQuota()
		err = cmp.Or(q.unauthenticated(ctx, c), err)
	}
	if err != nil {
		return nil, err
	}
	reply, err := next(ctx, c)
	if err != nil {
		q.settle(reservation{reserved, 0})
		return nil, err
	}
	q.settle(reservation{reserved, reply.Revision})
	return reply, nil
}

// unauthenticated returns etcd's refusal of a caller that has not logged in, or nil. Which of its
// writes fit would tell such a caller the sizes of keys.
func (q *Stage) unauthenticated(ctx context.Context, c *call.Call) error {
	if err := q.Try(ctx, c.Caller.Credential, []byte(q.Prefix), nil); upstream.Stale(err) {
		return err
	}
	return nil
}

// lockSuffix is the most that etcd adds to a lock's name to make its key: a slash and a lease.
const lockSuffix = 1 + 16

// growth is the most that a request can add, given the present size of each key. What it deletes
// or shrinks is not set against that: many requests at once could each claim the same room.
func growth(req proto.Message, sizeOf func(key []byte) int64) int64 {
	if txn, ok := req.(*pb.TxnRequest); ok {
		branch := func(ops []*pb.RequestOp) (sum int64) {
			for _, op := range ops {
				sum += growth(call.Step(op), sizeOf)
			}
			return sum
		}
		return max(branch(txn.Success), branch(txn.Failure))
	}
	for t := range call.Touches(req) {
		value, stores := t.Value()
		size := int64(len(t.Key()) + len(value))
		if t.Action == call.Contends {
			return size + lockSuffix
		} else if stores {
			return max(0, size-sizeOf(t.Key()))
		}
	}
	return 0
}
