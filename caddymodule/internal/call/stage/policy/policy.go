// Package policy refuses what a restricted handler does not offer. It goes by the traits in the
// table, so it also refuses any method that a later etcd adds.
package policy

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

var (
	errReadOnly   = status.Error(codes.PermissionDenied, "etcd_proxy: this endpoint is read_only")
	errUnconfined = status.Error(codes.PermissionDenied, "etcd_proxy: this request cannot be confined to a namespace")
)

// Confined lets through what stays inside a namespace.
type Confined struct{}

// Concerns takes every method.
func (Confined) Concerns(*call.Method) bool { return true }

// Handle tells a lower tier, by its refusal of a snapshot, why this handler is of no use to it.
func (Confined) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	switch {
	case c.Is(pb.Maintenance_Snapshot_FullMethodName):
		return nil, mirror.ErrNamespaced
	case c.Is(pb.Maintenance_Alarm_FullMethodName) && c.Writes:
		return nil, errUnconfined
	case !c.Method.Has(call.Confined) && !c.AsksOnlyPermission():
		return nil, errUnconfined
	}
	return passChecked(ctx, c, next)
}

// ReadOnly lets through what changes nothing.
type ReadOnly struct{}

// Concerns takes every method.
func (ReadOnly) Concerns(*call.Method) bool { return true }

// Handle judges a transaction by both of its branches.
func (ReadOnly) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if !c.Method.Has(call.ReadOnly) || c.Writes {
		return nil, errReadOnly
	}
	return passChecked(ctx, c, next)
}

// passChecked has etcd get the request as it was decoded and checked. In the caller's own bytes it
// might see more.
func passChecked(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	c.Changed()
	return next(ctx, c)
}
