package watchproxy

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/storage/mvcc"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// mirrorPatience is how long Read waits for a mirror that lags.
const mirrorPatience = 500 * time.Millisecond

// ErrNoAnswer marks a read that the mirror cannot answer now, and etcd might.
var ErrNoAnswer = errors.New("the mirror cannot answer")

// Range answers a valid request linearizably, whether or not it asks for that.
// It checks no permission.
func (p *Proxy) Range(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	store, err := p.mirror.Barrier(ctx)
	if err != nil {
		return nil, errors.Join(ErrNoAnswer, err)
	}
	resp, err := store.Range(ctx, req)
	switch {
	case errors.Is(err, mvcc.ErrCompacted):
		return nil, rpctypes.ErrGRPCCompacted
	case errors.Is(err, mvcc.ErrFutureRev):
		return nil, rpctypes.ErrGRPCFutureRev
	case err != nil:
		return nil, errors.Join(ErrNoAnswer, err)
	}
	origin := p.up.Origin()
	resp.Header.ClusterId, resp.Header.MemberId, resp.Header.RaftTerm = origin.Cluster, origin.Member, origin.Term
	// The store is a moment ahead of the watches.
	p.mirror.Observe(origin.Cluster, resp.Header.Revision)
	return resp, nil
}

// Read is a linearizable read for the proxy itself: from the mirror, or with
// the proxy's own credential while the mirror cannot answer.
func (p *Proxy) Read(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	brief, cancel := wake.Briefly(ctx, mirrorPatience)
	defer cancel()
	resp, err := p.Range(brief, req)
	if errors.Is(err, ErrNoAnswer) {
		return pb.NewKVClient(p.up.Own()).Range(ctx, req)
	}
	return resp, err
}
