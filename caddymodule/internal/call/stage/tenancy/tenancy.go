// Package tenancy keeps the clients of a namespace from the leases of others.
//
// A lease belongs to a namespace from its grant, by an ID that says so. A lease whose ID does not,
// as it was chosen by a client or by etcd, is open to all who know that ID. Only its keys can then
// tell that it is somebody else's.
package tenancy

import (
	"context"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// maxGrants is how many IDs are tried for one lease.
	maxGrants = 8
	// contenderTTL is that of the lease which etcd grants for a Lock or Campaign that has none.
	contenderTTL = 60
)

var errForeignKeys = status.Error(codes.PermissionDenied, "etcd_proxy: the lease holds keys outside the namespace")

// Stage goes by the call's Namespace and Leases.
type Stage struct {
	// AsCaller makes calls with the credential in their context, and AsProxy with the proxy's own.
	AsCaller, AsProxy pb.LeaseClient
	// Try asks etcd whether a caller may read a range.
	Try func(ctx context.Context, who upstream.Credential, key, end []byte) error
	// LeasesOutside returns the leases that hold a key outside a namespace, if the mirror can tell.
	LeasesOutside func(context.Context, keyspace.Namespace) (map[int64]bool, error)
}

// Concerns takes the methods that grant, list or take leases. Keep-alives go by the call's Leases.
func (*Stage) Concerns(m *call.Method) bool {
	return m.Shape == call.Unary && (m.Of("Lease") || m.Has(call.TakesLease))
}

// Handle has a foreign lease look like one that does not exist.
func (s *Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	switch req := c.Message.(type) {
	case *pb.LeaseGrantRequest:
		return s.grant(ctx, c, req, next)
	case *pb.LeaseLeasesRequest:
		return s.list(ctx, c, next)
	case *pb.LeaseTimeToLiveRequest:
		return s.timeToLive(ctx, c, req.ID, next)
	case *pb.LeaseRevokeRequest:
		foreign, err := s.holdsForeignKeys(ctx, c, c.Leases.Visible(req.ID))
		if err != nil {
			return nil, err
		}
		if foreign {
			return nil, errForeignKeys
		}
	}
	return s.hideForeign(ctx, c, next)
}

// hideForeign replaces the request's foreign IDs. They are back when the call ends, for the stages
// that then look at what was asked.
func (s *Stage) hideForeign(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	for t := range call.Touches(c.Message) {
		if t.Action == call.Contends && *t.Lease == 0 {
			if err := s.grantToContender(ctx, c, t.Lease); err != nil {
				return nil, err
			}
		}
		if t.Lease != nil && c.Leases.Foreign(*t.Lease) {
			asked := *t.Lease
			*t.Lease = c.Leases.Visible(asked)
			c.Changed()
			c.Stream.Defer(func(*status.Status) { *t.Lease = asked })
		}
	}
	return next(ctx, c)
}

func (s *Stage) timeToLive(ctx context.Context, c *call.Call, id int64, next call.Handler) (*call.Reply, error) {
	reply, err := s.hideForeign(ctx, c, next)
	if err != nil || !c.Leases.Foreign(id) {
		return reply, err
	}
	var resp pb.LeaseTimeToLiveResponse
	return reply, reply.Edit(&resp, func() error {
		resp.ID = id
		return nil
	})
}

// grant chooses the ID, unless the client has.
func (s *Stage) grant(ctx context.Context, c *call.Call, req *pb.LeaseGrantRequest, next call.Handler) (reply *call.Reply, err error) {
	if c.Leases.Foreign(req.ID) {
		return nil, rpctypes.ErrGRPCLeaseExist
	}
	if req.ID != 0 {
		return next(ctx, c)
	}
	err = withFreeID(c, &req.ID, func() (err error) {
		reply, err = next(ctx, c)
		return err
	})
	return reply, err
}

// grantToContender grants the lease that etcd otherwise would, with an ID that any tenant could use.
func (s *Stage) grantToContender(ctx context.Context, c *call.Call, id *int64) error {
	err := withFreeID(c, id, func() error {
		_, err := s.AsCaller.LeaseGrant(upstream.OnBehalf(ctx, c.Stream.Metadata()), &pb.LeaseGrantRequest{ID: *id, TTL: contenderTTL})
		return err
	})
	return call.AsOfLockService(err)
}

// withFreeID puts IDs into a field of the request, until grant finds one that is not taken.
func withFreeID(c *call.Call, id *int64, grant func() error) error {
	*id = c.Leases.Next()
	for tries := 1; ; tries++ {
		c.Changed()
		err := grant()
		if tries == maxGrants || !upstream.Is(err, rpctypes.ErrGRPCLeaseExist) {
			return err
		}
		*id = c.Leases.Random()
	}
}

// holdsForeignKeys asks etcd whether a lease holds a key outside the namespace.
func (s *Stage) holdsForeignKeys(ctx context.Context, c *call.Call, id int64) (bool, error) {
	resp, err := s.AsCaller.LeaseTimeToLive(upstream.OnBehalf(ctx, c.Stream.Metadata()), &pb.LeaseTimeToLiveRequest{ID: id, Keys: true})
	return slices.ContainsFunc(resp.GetKeys(), func(key []byte) bool { return !c.Namespace.Holds(key) }), err
}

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
