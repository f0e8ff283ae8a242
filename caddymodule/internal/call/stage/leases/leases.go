// Package leases lets the proxy's lease service see the calls that start, end and inspect leases.
package leases

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
)

// A Service knows the leases that pass through the proxy, and in strict mode their deadlines.
type Service interface {
	Granted(ctx context.Context, client account.Name, resp *pb.LeaseGrantResponse, chosen bool) error
	Revoked(id int64)
	Correct(context.Context, *pb.LeaseTimeToLiveResponse) error
}

// Stage tells the service of each reply before the client gets it.
type Stage struct{ Service Service }

// Concerns leaves out keep-alives, which the service answers itself.
func (Stage) Concerns(m *call.Method) bool { return m.Of("Lease") && m.Shape == call.Unary }

// Handle fails a call whose reply the service cannot stand behind.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	c.Room.Expect(call.DecodeCopies)
	reply, err := next(ctx, c)
	if err != nil {
		return nil, err
	}
	switch req := c.Message.(type) {
	case *pb.LeaseGrantRequest:
		// A marked ID is a proxy's choice, even if that was a lower tier.
		chosen := req.ID != 0 && !leaseid.Marked(req.ID)
		var resp pb.LeaseGrantResponse
		err = reply.Edit(&resp, func() error { return s.Service.Granted(ctx, c.Account.Name(), &resp, chosen) })
	case *pb.LeaseRevokeRequest:
		s.Service.Revoked(req.ID)
	case *pb.LeaseTimeToLiveRequest:
		var resp pb.LeaseTimeToLiveResponse
		err = reply.Edit(&resp, func() error { return s.Service.Correct(ctx, &resp) })
	}
	return reply, err
}
