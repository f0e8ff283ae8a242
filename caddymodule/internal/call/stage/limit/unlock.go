package limit

import (
	"bytes"
	"context"
	"strconv"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// Locks knows which locks are held.
type Locks struct {
	Mirror *mirror.Mirror
	// InUse reports whether a lease was granted or renewed here.
	InUse func(id int64) bool
}

// Unlocks reports whether a call gives up a lock or an election. Its method alone does not tell:
// clientv3 unlocks with a plain delete, and etcd's Unlock deletes any key that it is given. But
// the key of a lock ends in the ID of its own lease.
func (l Locks) Unlocks(ctx context.Context, c *call.Call) bool {
	key, declared := releasedKey(c.Message)
	id, err := strconv.ParseInt(string(key[bytes.LastIndexByte(key, '/')+1:]), 16, 64)
	named := err == nil && id != 0
	if !named && !declared {
		return false
	}
	var row *pb.RangeResponse
	store, err := l.Mirror.Latest(ctx)
	if err == nil && store.Covers(key, nil) {
		row, _ = store.Range(ctx, &pb.RangeRequest{Key: key})
	}
	switch {
	case row == nil: // The mirror cannot tell.
		return declared || l.InUse(id)
	case len(row.Kvs) == 0:
		return declared
	}
	return named && row.Kvs[0].Lease == id
}

// releasedKey returns the key of a request that could be an unlock, and whether it says that it is one.
func releasedKey(req proto.Message) (key []byte, declared bool) {
	switch r := req.(type) {
	case *v3lockpb.UnlockRequest:
		return r.Key, true
	case *v3electionpb.ResignRequest:
		return r.Leader.GetKey(), true
	case *pb.DeleteRangeRequest:
		if len(r.GetRangeEnd()) == 0 && !r.GetPrevKv() {
			return r.GetKey(), false
		}
	case *pb.TxnRequest:
		// clientv3 resigns on condition that the key is still its own.
		if len(r.Compare) == 1 && len(r.Compare[0].RangeEnd) == 0 && len(r.Success) == 1 && len(r.Failure) == 0 {
			return releasedKey(r.Success[0].GetRequestDeleteRange())
		}
	}
	return nil, false
}
