package tenancy

import (
	"context"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// leaseLookups is how many leases are inspected at once for one list.
const leaseLookups = 16

// list leaves out the leases of other namespaces, and those that hold keys outside this one.
func (s *Stage) list(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	reply, err := next(ctx, c)
	if upstream.Is(err, rpctypes.ErrGRPCPermissionDenied) {
		reply, err = s.listAsProxy(ctx, c, err)
	}
	if err != nil {
		return nil, err
	}
	var list pb.LeaseLeasesResponse
	return reply, reply.Edit(&list, func() error {
		list.Leases = slices.DeleteFunc(list.Leases, func(l *pb.LeaseStatus) bool { return c.Leases.Foreign(l.ID) })
		outside, err := s.outside(ctx, c, list.Leases)
		list.Leases = slices.DeleteFunc(list.Leases, func(l *pb.LeaseStatus) bool { return outside[l.ID] })
		return err
	})
}

// listAsProxy is for a caller whom etcd denies the list, as it may not read the keys of every lease
// in the cluster. One that may read the namespace can read those of all that it will be shown.
func (s *Stage) listAsProxy(ctx context.Context, c *call.Call, denial error) (*call.Reply, error) {
	key, end := keyspace.Prefix(string(c.Namespace))
	if s.Try(ctx, c.Caller.Credential, key, end) != nil {
		return nil, denial
	}
	list, err := s.AsProxy.LeaseLeases(ctx, &pb.LeaseLeasesRequest{})
	if err != nil {
		return nil, denial
	}
	return call.Paged(c.Method, call.Page(list)), nil
}

// outside returns those leases that hold a key outside the namespace. A mirror of one prefix cannot
// tell, and etcd is then asked about each.
func (s *Stage) outside(ctx context.Context, c *call.Call, leases []*pb.LeaseStatus) (map[int64]bool, error) {
	if len(leases) == 0 {
		return nil, nil
	}
	if found, err := s.LeasesOutside(ctx, c.Namespace); err == nil {
		return found, nil
	}
	var mu sync.Mutex
	found := map[int64]bool{}
	lookups, ctx := errgroup.WithContext(ctx)
	lookups.SetLimit(leaseLookups)
	for _, l := range leases {
		lookups.Go(contain.Func(func() error {
			foreign, err := s.holdsForeignKeys(ctx, c, l.ID)
			if !foreign && !upstream.Is(err, rpctypes.ErrGRPCPermissionDenied) {
				return err
			}
			mu.Lock()
			defer mu.Unlock()
			found[l.ID] = true
			return nil
		}))
	}
	return found, lookups.Wait()
}
