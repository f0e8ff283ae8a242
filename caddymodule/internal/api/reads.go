package api

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc/mem"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// mirrorPatience is how long a read waits for its permission and for a mirror that lags,
	// before etcd is asked instead. Waiting for room and reading do not count.
	mirrorPatience = 2 * time.Second
	// lastWordWait is how long a stale read waits for an etcd that is not yet known to be lost.
	lastWordWait = 250 * time.Millisecond
	// maxViews is how often a read starts, if its store is replaced or compacted under it.
	maxViews = 3
)

// rangeFromMirror answers Range from the mirror. Whatever is in doubt goes to
// etcd, whose answer or refusal is right by definition: an invalid request, a
// caller who may not be allowed, a mirror that is not following or lacks some of the keys.
func (h *Handler) rangeFromMirror(op *operation) error {
	if err := h.tryMirror(op); !errors.Is(err, mirror.ErrNoAnswer) {
		return err
	}
	return h.forward(op, h.filterFor(op))
}

func (h *Handler) tryMirror(op *operation) error {
	call := op.call
	l := &listing{req: op.message.(*pb.RangeRequest), ns: namespace{h.opts.Namespace}, room: h.roomFor(op)}
	defer l.room.leave()
	_, knownOrder := pb.RangeRequest_SortOrder_name[int32(l.req.SortOrder)]
	_, knownTarget := pb.RangeRequest_SortTarget_name[int32(l.req.SortTarget)]
	if len(l.req.Key) == 0 || !knownOrder || !knownTarget || !h.cluster.Mirror.Covers(l.req.Key, l.req.RangeEnd) {
		return mirror.ErrNoAnswer
	}
	// The mirror has the code of 3.7, which answers keys_only from its index, where there
	// are no leases. Older releases read each row and drop only its value.
	if l.req.KeysOnly && h.release.before(h.cluster.Upstream, version.V3_7) {
		l.req.KeysOnly, l.dropValues = false, true
	}
	reply, err := h.list(call, l)
	if err != nil {
		// The gateway's room would otherwise last beside that of etcd's reply.
		l.room.shrink(0)
		return err
	}
	op.revision = l.revision
	return call.SendPieces(reply)
}

func (h *Handler) list(call *rpc.Stream, l *listing) (mem.BufferSlice, error) {
	who := upstream.CredentialOf(call.Context(), call.Metadata())
	for range maxViews {
		view, err := h.viewFor(call.Context(), who, l.req)
		if err != nil && h.opts.StaleReads > 0 && l.req.Serializable && !upstream.RequiresLeader(call.Metadata()) && !upstream.Denied(err) {
			view, err = h.staleViewFor(call.Context(), who, l.req)
		}
		if err != nil {
			return nil, mirror.ErrNoAnswer
		}
		if reply, err := l.read(call.Context(), view); !errors.Is(err, mirror.ErrNoAnswer) {
			return reply, err
		}
	}
	return nil, mirror.ErrNoAnswer
}

// viewFor returns the mirror, if that is current and who may read what req asks for.
func (h *Handler) viewFor(ctx context.Context, who upstream.Credential, req *pb.RangeRequest) (mirror.View, error) {
	ctx, cancel := wake.Briefly(ctx, mirrorPatience)
	defer cancel()
	if err := h.cluster.Fault(); err != nil {
		return mirror.View{}, mirror.ErrNoAnswer
	}
	if err := h.cluster.Auth.Try(ctx, who, req.Key, req.RangeEnd); err != nil {
		return mirror.View{}, err
	}
	return h.cluster.Mirror.View(ctx)
}

// staleViewFor returns the mirror if etcd is lost, the mirror was current lately, and etcd had let who
// read what req asks for.
func (h *Handler) staleViewFor(ctx context.Context, who upstream.Credential, req *pb.RangeRequest) (mirror.View, error) {
	ctx, cancel := wake.Briefly(ctx, lastWordWait)
	defer cancel()
	// A member without a leader still answers a serializable read. And the upstream takes a moment to
	// notice a loss.
	fault := h.cluster.Upstream.Fault()
	if errors.Is(fault, rpctypes.ErrNoLeader) || fault == nil && h.cluster.Auth.Answers(ctx, who, req.Key, req.RangeEnd) {
		return mirror.View{}, mirror.ErrNoAnswer
	}
	view, currentAt, err := h.cluster.Mirror.StaleView()
	if err != nil || time.Since(currentAt) > h.opts.StaleReads || !h.cluster.Auth.WasAllowed(who, req.Key, req.RangeEnd, currentAt) {
		return mirror.View{}, mirror.ErrNoAnswer
	}
	return view, nil
}
