package api

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// mirrorPatience is how long a read may take here before etcd is asked instead.
const mirrorPatience = 2 * time.Second

// rangeFromMirror answers Range from the mirror. Whatever is in doubt goes to
// etcd, whose answer or refusal is right by definition: an invalid request, a
// caller who may not be allowed, a mirror that is not following.
func (h *Handler) rangeFromMirror(call *rpc.Stream) error {
	return rpc.Unary(call, func(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
		ns := namespace{h.opts.Namespace}
		ns.enter(req)
		resp, err := h.tryMirror(ctx, upstream.Token(call.Metadata()), req)
		if errors.Is(err, watchproxy.ErrNoAnswer) {
			resp, err = pb.NewKVClient(h.cluster.Upstream.Callers()).Range(upstream.OnBehalf(ctx, call.Metadata()), req)
			header := resp.GetHeader()
			h.cluster.Watches.Observe(header.GetClusterId(), header.GetRevision(), header.GetRaftTerm())
		}
		ns.leave(resp)
		return resp, err
	})
}

func (h *Handler) tryMirror(ctx context.Context, token string, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	_, knownOrder := pb.RangeRequest_SortOrder_name[int32(req.SortOrder)]
	_, knownTarget := pb.RangeRequest_SortTarget_name[int32(req.SortTarget)]
	if len(req.Key) == 0 || !knownOrder || !knownTarget || h.cluster.Fault() != nil {
		return nil, watchproxy.ErrNoAnswer
	}
	ctx, cancel := wake.Briefly(ctx, mirrorPatience)
	defer cancel()
	if h.cluster.Auth.Try(ctx, token, req.Key, req.RangeEnd) != nil {
		return nil, watchproxy.ErrNoAnswer
	}
	return h.rangeAsUpstream(ctx, req)
}
