package watchproxy

import (
	"context"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// Read is a linearizable read for the proxy itself: from the mirror, or with
// the proxy's own credential while the mirror cannot answer.
func (p *Proxy) Read(ctx context.Context, req *pb.RangeRequest) (*pb.RangeResponse, error) {
	resp, err := p.Range(ctx, req)
	if errors.Is(err, ErrNoAnswer) {
		return pb.NewKVClient(p.up.Own()).Range(ctx, req)
	}
	return resp, err
}
