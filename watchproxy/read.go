package watchproxy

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
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// mirrorPatience is how long Read waits for a mirror that lags.
	mirrorPatience = 500 * time.Millisecond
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
	proxy *Proxy
	store *mirror.Store
	// term is etcd's when the view was taken. The upstream may hear of an election only at its next probe.
	term uint64
}

// View waits for a mirror that lags, and fails with ErrNoAnswer if that is not following.
func (p *Proxy) View(ctx context.Context) (View, error) {
	store, term, err := p.mirror.Barrier(ctx)
	if err != nil {
		return View{}, errors.Join(ErrNoAnswer, err)
	}
	return View{p, store, term}, nil
}

// StaleView is for a mirror that cannot be shown to be current. It also returns when that last was.
func (p *Proxy) StaleView() (_ View, currentAt time.Time, _ error) {
	store, err := p.Store()
	return View{proxy: p, store: store}, p.mirror.CurrentAt(), err
}

// Covers reports whether the mirror has every key of a range, as on the wire.
func (p *Proxy) Covers(key, end []byte) bool {
	return keyspace.Namespace(p.mirror.Prefix()).Covers(key, end)
}

// Range answers a valid request.
func (v View) Range(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	if !v.store.Covers(req.Key, req.RangeEnd) {
		return nil, ErrNoAnswer
	}
	return v.complete(v.store.Range(ctx, req))
}

// Scan is Range in pages, for a request with no order or filter; see mirror.Store.Scan.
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
	origin := v.proxy.up.Origin()
	origin.Cluster = cmp.Or(origin.Cluster, v.proxy.mirror.Cluster()) // No member may have answered since a restart.
	origin.Term = max(origin.Term, v.term)
	resp.Header.ClusterId, resp.Header.MemberId, resp.Header.RaftTerm = origin.Cluster, origin.Member, origin.Term
	// The store is a moment ahead of the watches.
	v.proxy.Observe(origin.Cluster, resp.Header.Revision, origin.Term)
	return resp, nil
}

// Range answers a valid request linearizably, whether or not it asks for that.
// It checks no permission.
func (p *Proxy) Range(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	view, err := p.View(ctx)
	if err != nil {
		return nil, err
	}
	return view.Range(ctx, req)
}

// Read is a linearizable read for the proxy itself: from the mirror, or with
// the proxy's own credential while the mirror cannot answer.
func (p *Proxy) Read(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	brief, cancel := wake.Briefly(ctx, mirrorPatience)
	defer cancel()
	for patience := brief; ; patience = ctx {
		var resp *pb.RangeResponse
		view, err := p.View(patience)
		if err == nil {
			resp, err = view.Range(ctx, req)
		}
		if !errors.Is(err, ErrNoAnswer) {
			return resp, err
		}
		if p.beginDirectRead(ctx) {
			defer p.directReads.Release(1)
			return pb.NewKVClient(p.up.Own()).Range(ctx, req)
		}
		if ctx.Err() != nil {
			return nil, status.FromContextError(ctx.Err()).Err()
		}
		// etcd has no room, so wait for the mirror after all. Any number of callers share its one read.
	}
}

func (p *Proxy) beginDirectRead(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, mirrorPatience)
	defer cancel()
	return p.directReads.Acquire(ctx, 1) == nil
}
