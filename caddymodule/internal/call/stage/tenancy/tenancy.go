// Package tenancy keeps the clients of a namespace from the leases of others.
package tenancy

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// leaseLookups is how many leases are inspected at once for one list.
const leaseLookups = 16

var errForeignKeys = status.Error(codes.PermissionDenied, "etcd_proxy: the lease holds keys outside the namespace")

// Stage goes by the call's Namespace.
type Stage struct {
	// AsCaller makes calls with the credential in their context.
	AsCaller pb.LeaseClient
}

// Concerns takes the Lease service.
func (Stage) Concerns(m *call.Method) bool { return m.Of("Lease") }

// Handle checks a revoke, and cuts a list.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	switch req := c.Message.(type) {
	case *pb.LeaseRevokeRequest:
		foreign, err := s.holdsForeignKeys(ctx, c, req.ID)
		if err != nil {
			return nil, err
		}
		if foreign {
			return nil, errForeignKeys
		}
	case *pb.LeaseLeasesRequest:
		reply, err := next(ctx, c)
		if err != nil {
			return nil, err
		}
		var list pb.LeaseLeasesResponse
		return reply, reply.Edit(&list, func() error { return s.hideForeign(ctx, c, &list) })
	}
	return next(ctx, c)
}

// holdsForeignKeys asks etcd whether a lease holds a key outside the namespace.
func (s Stage) holdsForeignKeys(ctx context.Context, c *call.Call, id int64) (bool, error) {
	resp, err := s.AsCaller.LeaseTimeToLive(upstream.OnBehalf(ctx, c.Stream.Metadata()), &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})
	return slices.ContainsFunc(resp.GetKeys(), func(key []byte) bool { return !c.Namespace.Holds(key) }), err
}

func (s Stage) hideForeign(ctx context.Context, c *call.Call, list *pb.LeaseLeasesResponse) error {
	lookups, ctx := errgroup.WithContext(ctx)
	lookups.SetLimit(leaseLookups)
	for i, l := range list.Leases {
		lookups.Go(contain.Func(func() error {
			foreign, err := s.holdsForeignKeys(ctx, c, l.ID)
			if foreign {
				list.Leases[i] = nil
			}
			return err
		}))
	}
	err := lookups.Wait()
	list.Leases = slices.DeleteFunc(list.Leases, func(l *pb.LeaseStatus) bool { return l == nil })
	return err
}
