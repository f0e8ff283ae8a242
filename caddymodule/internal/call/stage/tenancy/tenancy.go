// Package tenancy keeps the clients of a namespace from the leases of others.
//
// A lease belongs to a namespace from its grant, by an ID that says so. A lease whose ID does not,
// as it was chosen by a client or by etcd, is open to all who know that ID. Only its keys can then
// tell that it is somebody else's.
package tenancy

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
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
