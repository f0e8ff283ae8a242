package api

import (
	"context"
	"errors"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// A quota bounds the live keys and values of a namespace.
//
// The mirror knows their size, but hears of a write only after etcd has made it. So each write
// reserves what it may add, until the mirror has its revision. While there is room for the whole of
// a write, it waits for nothing. Otherwise it waits for the mirror, and is judged by what it adds
// to the keys that it replaces.
type quota struct {
	watches *watchproxy.Proxy
	prefix  string
	limit   int64

	// mu guards the rest.
	mu sync.Mutex
	// reserved is for the writes that are under way, and for those in written.
	reserved int64
	// written are the reservations that wait for the mirror, in about the order of their revisions.
	written []reservation
}

type reservation struct{ bytes, revision int64 }

// reserve returns the bytes that it has set aside for a request. They must be settled.
func (q *quota) reserve(ctx context.Context, req proto.Message) (int64, error) {
	whole := growth(req, func([]byte) int64 { return 0 })
	if whole == 0 {
		return 0, nil
	}
	if store, err := q.watches.Store(); err == nil {
		if bytes, err := q.try(ctx, store, func(*mirror.Catalog) int64 { return whole }); err == nil {
			return bytes, nil
		}
	}
	var bytes int64
	store, err := q.watches.Latest(ctx)
	if err == nil {
		bytes, err = q.try(ctx, store, func(keys *mirror.Catalog) int64 { return growth(req, keys.SizeOf) })
	}
	if err != nil && !errors.Is(err, rpctypes.ErrGRPCNoSpace) {
		return 0, status.Error(codes.Unavailable, "etcd_proxy: the quota cannot be checked until the mirror is ready")
	}
	return bytes, err
}

func (q *quota) try(ctx context.Context, store *mirror.Store, need func(*mirror.Catalog) int64) (int64, error) {
	keys, err := store.Catalog(ctx, q.prefix)
	if err != nil {
		return 0, err
	}
	bytes := need(keys)
	q.mu.Lock()
	defer q.mu.Unlock()
	// A revision above the floor is of a history that has been replaced.
	mirrored, floor := store.Rev(), q.watches.Floor()
	for len(q.written) > 0 && (q.written[0].revision <= mirrored || q.written[0].revision > floor) {
		q.reserved, q.written = q.reserved-q.written[0].bytes, q.written[1:]
	}
	if bytes > 0 && keys.Bytes()+q.reserved+bytes > q.limit {
		return 0, rpctypes.ErrGRPCNoSpace
	}
	q.reserved += bytes
	return bytes, nil
}

// settle takes the revision in etcd's reply, or 0 if there was none.
func (q *quota) settle(r reservation) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if r.revision == 0 || r.bytes == 0 {
		q.reserved -= r.bytes
	} else {
		q.written = append(q.written, r)
	}
}

// growth is the most that a request can add, given the present size of each key. What it deletes
// or shrinks is not set against that: many requests at once could each claim the same room.
func growth(req proto.Message, sizeOf func(key []byte) int64) int64 {
	if txn, ok := req.(*pb.TxnRequest); ok {
		branch := func(ops []*pb.RequestOp) (sum int64) {
			for _, op := range ops {
				sum += growth(chosen(op), sizeOf)
			}
			return sum
		}
		return max(branch(txn.Success), branch(txn.Failure))
	}
	t, _ := touchOf(req)
	if t.size == 0 || takesLock(req) {
		return t.size
	}
	return max(0, t.size-sizeOf(t.key))
}
