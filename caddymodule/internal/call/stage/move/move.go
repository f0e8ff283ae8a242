// Package move ties calls to their connection, so that its client can be sent to another proxy.
package move

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
)

// Stage comes before all that can fail for want of etcd.
type Stage struct {
	Handler *moving.Handler
	// LostFor is how long no member has answered.
	LostFor func() time.Duration
}

// Concerns takes every method.
func (Stage) Concerns(*call.Method) bool { return true }

// Handle holds only the streams that a service has taken over, as clients resume those by themselves.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	reply, err := next(ctx, c)
	if err != nil {
		c.Caller.Conn.Failed(s.LostFor())
	} else if c.Stream.Consumer() != nil {
		c.Caller.Conn.Hold(c.Stream, s.Handler)
	}
	return reply, err
}
