package watchproxy

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// mirrorPatience is how long Read waits for a mirror that lags.
const mirrorPatience = 500 * time.Millisecond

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
