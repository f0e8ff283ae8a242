package api

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/protobuf/proto"
)

// rangeAsUpstream reads the mirror as the etcd behind it would read its store.
// The mirror has the code of 3.7, which answers keys_only from its index, where
// there are no leases. Older releases read each row and drop only its value.
func (h *Handler) rangeAsUpstream(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	if !req.KeysOnly || !h.release.before(h.cluster.Upstream, version.V3_7) {
		return h.cluster.Watches.Range(ctx, req)
	}
	rows := proto.CloneOf(req)
	rows.KeysOnly = false
	resp, err := h.cluster.Watches.Range(ctx, rows)
	for _, kv := range resp.GetKvs() {
		kv.Value = nil
	}
	return resp, err
}
