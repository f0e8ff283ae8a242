package member

import (
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3compactor"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"go.uber.org/zap"
)

// DefaultRetention is for a cluster that hosted members have founded. etcd's own default
// keeps all history until the quota is reached, and then refuses writes.
const DefaultRetention = time.Hour

var errNotLeader = errors.New("only the leader compacts")

// A compactor is etcd's periodic compactor, run from outside so that its retention can
// change while the member runs.
type compactor struct {
	server *etcdserver.EtcdServer

	mu sync.Mutex
	// periodic is nil unless retention is positive.
	retention time.Duration
	periodic  v3compactor.Compactor
}

// retain keeps this much history from now on, or all of it unless that is positive.
func (c *compactor) retain(retention time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if retention == c.retention {
		return
	}
	if c.periodic != nil {
		c.periodic.Stop()
	}
	c.retention, c.periodic = retention, nil
	if retention > 0 {
		// New fails only for an unknown mode.
		c.periodic, _ = v3compactor.New(zap.NewNop(), v3compactor.ModePeriodic, retention, c.server.KV(), c)
		c.periodic.Run()
	}
}

// Compact is called by periodic, which tries again after an error.
func (c *compactor) Compact(ctx context.Context, req *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	if c.server.Leader() != c.server.MemberID() {
		return nil, errNotLeader
	}
	resp, err := c.server.Compact(ctx, req)
	if err != nil && ctx.Err() == nil && !errors.Is(err, mvcc.ErrCompacted) {
		c.server.Logger().Warn("compacting", zap.Int64("revision", req.Revision), zap.Error(err))
	}
	return resp, err
}
