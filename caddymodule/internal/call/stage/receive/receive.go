// Package receive takes requests in. Decoding a large one is costly, so that is a stage of
// its own, which comes after the client's limits.
package receive

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// Read reads a call's one request, and decodes it if it is small.
type Read struct{}

// Concerns takes the methods that have one request.
func (Read) Concerns(m *call.Method) bool { return m.Shape != call.Duplex }

// Handle refuses a request that is missing, too large or malformed.
func (Read) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	err := c.Receive()
	if err == nil && c.Small() {
		err = c.Decode()
	}
	if err != nil {
		return nil, err
	}
	return next(ctx, c)
}

// Decode decodes the requests that Read has left.
type Decode struct{ Read }

// Handle refuses a request that is malformed, or that the budget has no room for.
func (Decode) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if err := c.Decode(); err != nil {
		return nil, err
	}
	return next(ctx, c)
}

// NoLoop refuses a call that has passed this proxy before.
type NoLoop struct{ Looped func(via []string) bool }

// Concerns takes every method.
func (NoLoop) Concerns(*call.Method) bool { return true }

// Handle goes by the proxies that have put their IDs on the call.
func (s NoLoop) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if s.Looped(c.Stream.Metadata()[upstream.ViaKey]) {
		return nil, call.ErrLoop
	}
	return next(ctx, c)
}
