// Package floor makes the proxy agree with a reply before its client gets that. No watch, read or
// permission then shows the client an older state than it has already seen.
package floor

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// compactWait bounds how long a compaction's reply waits for the mirror.
const compactWait = 5 * time.Second

// A Mirror is the proxy's copy of the keyspace.
type Mirror interface {
	// Observe raises the floor to the revision in a reply's header.
	Observe(cluster uint64, rev int64, term uint64)
	// Sync waits for every write and compaction that was complete before the call.
	Sync(context.Context) error
}

// Stage comes before all that answer calls.
type Stage struct {
	Mirror Mirror
	// ForgetRights drops what the proxy remembers of etcd's permissions.
	ForgetRights func()
}

// Concerns takes every method.
func (Stage) Concerns(*call.Method) bool { return true }

// Handle looks only at the header of each reply.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	reply, err := next(ctx, c)
	if err != nil {
		return nil, err
	}
	if c.Method.Has(call.ChangesRights) {
		s.ForgetRights()
	}
	if c.Is(pb.KV_Compact_FullMethodName) {
		ctx, cancel := wake.Briefly(c.Stream.Context(), compactWait)
		defer cancel()
		_ = s.Mirror.Sync(ctx) // If it fails, the next poll tells the mirror.
	}
	return reply.Each(s.observe)
}

func (s Stage) observe(r *call.Reply) error {
	s.Mirror.Observe(r.Cluster, r.Revision, r.Term)
	return nil
}
