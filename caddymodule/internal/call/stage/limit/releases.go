package limit

import (
	"bytes"
	"context"
	"strconv"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A call that gives up a lease, a lock or an election is not limited, as refusing it would leave
// other clients waiting. But each is a raft entry, so it must really give something up. That has to
// exist, and a client has only a few attempts at it.

const (
	// maxAttempts is how often in an attemptPeriod a client may try to give up one thing.
	maxAttempts   = 3
	attemptPeriod = 10 * time.Second
)

// A release is what a request would give up: a lease, or a key that ends in the ID of its own lease.
// Its method alone does not tell. clientv3 unlocks with a plain delete, and etcd's Unlock deletes
// any key that it is given.
type release struct {
	lease int64
	key   string
	// created, unless 0, is the create revision that the key must have.
	created int64
}

// releaseOf returns a release without a lease if the request is none.
func releaseOf(req proto.Message) release {
	switch r := req.(type) {
	case *pb.LeaseRevokeRequest:
		return release{lease: r.ID}
	case *v3lockpb.UnlockRequest:
		return releaseOfKey(r.Key, 0)
	case *v3electionpb.ResignRequest:
		if r.Leader.GetRev() > 0 {
			return releaseOfKey(r.Leader.Key, r.Leader.Rev)
		}
	case *pb.DeleteRangeRequest:
		if len(r.GetRangeEnd()) == 0 && !r.GetPrevKv() {
			return releaseOfKey(r.GetKey(), 0)
		}
	case *pb.TxnRequest:
		if len(r.Compare) == 1 && len(r.Success) == 1 && len(r.Failure) == 0 {
			return resignation(r.Compare[0], releaseOf(r.Success[0].GetRequestDeleteRange()))
		}
	}
	return release{}
}

func releaseOfKey(key []byte, created int64) release {
	lease, err := strconv.ParseInt(string(key[bytes.LastIndexByte(key, '/')+1:]), 16, 64)
	if err != nil {
		return release{}
	}
	return release{lease, string(key), created}
}

// resignation knows that clientv3 resigns on condition that the key is still its own.
func resignation(condition *pb.Compare, r release) release {
	r.created = condition.GetCreateRevision()
	stillOwn := &pb.Compare{Key: []byte(r.key), Target: pb.Compare_CREATE, TargetUnion: condition.TargetUnion}
	if r.created <= 0 || !proto.Equal(condition, stillOwn) {
		return release{}
	}
	return r
}

// removes reports whether the release would delete a row, which may be nil.
func (r release) removes(row *mvccpb.KeyValue) bool {
	return row.GetLease() == r.lease && (r.created == 0 || r.created == row.CreateRevision)
}

// exists goes by what the proxy knows. Failing that it asks etcd, as the thing may have come through
// another proxy, but a client has only so many questions asked in vain.
func (s *Stage) exists(ctx context.Context, c *call.Call, r release) bool {
	isLease := r.key == ""
	switch {
	case isLease && c.Leases.Foreign(r.lease):
		return false
	case isLease && s.InUse(r.lease), !isLease && r.removes(s.Mirrored(ctx, []byte(r.key))):
		return true
	case !s.Clients.MayDoubt(c.Account.Name()):
		return false
	}
	found := s.ask(upstream.OnBehalf(ctx, c.Stream.Metadata()), r)
	if !found {
		s.Clients.Doubted(c.Account.Name())
	}
	return found
}

func (s *Stage) ask(ctx context.Context, r release) (found bool) {
	if r.key == "" {
		resp, _ := pb.NewLeaseClient(s.AsCaller).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: r.lease})
		return resp.GetGrantedTTL() > 0
	}
	resp, _ := pb.NewKVClient(s.AsCaller).Range(ctx, &pb.RangeRequest{Key: []byte(r.key)})
	return len(resp.GetKvs()) > 0 && r.removes(resp.Kvs[0])
}

type attempt struct {
	client account.Name
	release
}

// attempts counts those that have not succeeded. The zero value is ready.
type attempts struct {
	mu     sync.Mutex
	counts map[attempt]int
	since  time.Time
}

func (a *attempts) begin(at attempt) (ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if time.Since(a.since) > attemptPeriod {
		a.counts, a.since = map[attempt]int{}, time.Now()
	}
	a.counts[at]++
	return a.counts[at] <= maxAttempts
}

func (a *attempts) succeed(at attempt) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.counts, at)
}
