package mirror

import (
	"cmp"
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// readPatience is how long Read waits for a mirror that lags, and latestPatience how long Latest does.
	readPatience   = 500 * time.Millisecond
	latestPatience = 2 * time.Second
	// maxDirectReads is how many calls of Read may be at etcd at once. The mirror fails to answer
	// mostly because etcd is slow, and a read for each caller who waits would keep it so.
	maxDirectReads = 128
)

// ErrNoAnswer marks a read that the mirror cannot answer now, and etcd might.
var ErrNoAnswer = errors.New("the mirror cannot answer")

// A View reads the mirror linearizably: it shows every write that was complete before it
// was asked for. It checks no permission, and holds nothing, so it may be kept while a read
// waits. Its reads fail with ErrNoAnswer once the mirror has replaced its store.
type View struct {
	mirror *Mirror
	store  *Store
	// term is etcd's when the view was taken. The upstream may hear of an election only at its next probe.
	term uint64
}

// View waits for a mirror that lags, and fails with ErrNoAnswer if that is not following.
func (m *Mirror) View(ctx context.Context) (View, error) {
	store, term, err := m.Barrier(ctx)
	if err != nil {
		return View{}, errors.Join(ErrNoAnswer, err)
	}
	return View{m, store, term}, nil
}

// StaleView is for a mirror that cannot be shown to be current. It also returns when that last was.
func (m *Mirror) StaleView() (_ View, currentAt time.Time, _ error) {
	store, err := m.Store()
	return View{mirror: m, store: store}, m.CurrentAt(), err
}

// Store returns the sink's store as it is, or fails with ErrNoAnswer while that has none.
func (m *Mirror) Store() (*Store, error) {
	if store := m.published.Load(); store != nil {
		return store, nil
	}
	return nil, errors.Join(ErrNoAnswer, m.Fault())
}

// Latest is Store after a short wait for every write that a client here has been told of. Unlike
// View, it asks etcd nothing.
func (m *Mirror) Latest(ctx context.Context) (*Store, error) {
	ctx, cancel := wake.Briefly(ctx, latestPatience)
	defer cancel()
	floor := m.Floor()
	_ = m.changed.Until(ctx, func() bool {
		s := m.live.Load()
		if s == nil || s.applied.Load() >= floor {
			return true
		}
		s.wanted.Ring()
		return false
	})
	return m.Store()
}

// LatestRow returns a key's row in the Latest store, or nil if that has none.
func (m *Mirror) LatestRow(ctx context.Context, key []byte) *mvccpb.KeyValue {
	store, err := m.Latest(ctx)
	if err != nil {
		return nil
	}
	resp, _ := store.Range(ctx, &pb.RangeRequest{Key: key})
	if len(resp.GetKvs()) == 0 {
		return nil
	}
	return resp.Kvs[0]
}

// Covers reports whether the mirror has every key of a range, as on the wire.
func (m *Mirror) Covers(key, end []byte) bool {
	return keyspace.Namespace(m.settings.Load().Prefix).Covers(key, end)
}

// Range answers a valid request.
func (v View) Range(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	if !v.store.Covers(req.Key, req.RangeEnd) {
		return nil, ErrNoAnswer
	}
	return v.complete(v.store.Range(ctx, req))
}

// Scan is Range in pages, for a request with no order or filter; see Store.Scan.
func (v View) Scan(ctx context.Context, req *pb.RangeRequest, visit func([]*mvccpb.KeyValue) bool) (*pb.RangeResponse, error) {
	if !v.store.Covers(req.Key, req.RangeEnd) {
		return nil, ErrNoAnswer
	}
	return v.complete(v.store.Scan(ctx, req, visit))
}

// complete turns the store's answer into etcd's.
func (v View) complete(resp *pb.RangeResponse, err error) (*pb.RangeResponse, error) {
	switch {
	case errors.Is(err, mvcc.ErrCompacted):
		return nil, rpctypes.ErrGRPCCompacted
	case errors.Is(err, mvcc.ErrFutureRev):
		return nil, rpctypes.ErrGRPCFutureRev
	case err != nil:
		return nil, errors.Join(ErrNoAnswer, err)
	}
	origin := v.mirror.up.Origin()
	origin.Cluster = cmp.Or(origin.Cluster, v.mirror.cluster()) // No member may have answered since a restart.
	origin.Term = max(origin.Term, v.term)
	resp.Header.ClusterId, resp.Header.MemberId, resp.Header.RaftTerm = origin.Cluster, origin.Member, origin.Term
	// The store is a moment ahead of the watches.
	v.mirror.Observe(origin.Cluster, resp.Header.Revision, origin.Term)
	return resp, nil
}

// Read is a linearizable read for the proxy itself: from the mirror, or with
// the proxy's own credential while the mirror cannot answer.
func (m *Mirror) Read(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	brief, cancel := wake.Briefly(ctx, readPatience)
	defer cancel()
	for patience := brief; ; patience = ctx {
		var resp *pb.RangeResponse
		view, err := m.View(patience)
		if err == nil {
			resp, err = view.Range(ctx, req)
		}
		if !errors.Is(err, ErrNoAnswer) {
			return resp, err
		}
		if m.beginDirectRead(ctx) {
			defer m.directReads.Release(1)
			return pb.NewKVClient(m.up.Own()).Range(ctx, req)
		}
		if ctx.Err() != nil {
			return nil, status.FromContextError(ctx.Err()).Err()
		}
		// etcd has no room, so wait for the mirror after all. Any number of callers share its one read.
	}
}

func (m *Mirror) beginDirectRead(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, readPatience)
	defer cancel()
	return m.directReads.Acquire(ctx, 1) == nil
}
