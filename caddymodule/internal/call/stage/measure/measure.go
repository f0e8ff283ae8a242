// Package measure records what the calls do that nothing has refused: their writes, their keys and
// their time.
package measure

import (
	"context"
	"time"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// Stage comes after all that refuse calls.
type Stage struct {
	Heat *account.Heat
	// Took is told the time of each call that neither streams nor waits for a lock.
	Took func(method string, took time.Duration)
	// Wrote is told the revision of each write of keys, and when that arrived.
	Wrote func(rev int64, began time.Time)
}

// Concerns takes every method.
func (Stage) Concerns(*call.Method) bool { return true }

// Handle counts the keys that a call writes or, if it writes none, those that it reads.
func (s Stage) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	if c.Writes {
		c.Account.CountWrite()
	}
	for t := range call.Touches(c.Message) {
		if t.Writes() || t.Reads() && !c.Writes {
			s.Heat.Note(t.Key(), c.Writes, c.Account.Name())
		}
	}
	reply, err := next(ctx, c)
	if c.Method.Shape == call.Unary && !c.Method.Has(call.Waits) {
		s.Took(c.Method.Name, time.Since(c.Began))
	}
	if err == nil && c.Writes && c.Method.Has(call.Keys) {
		s.Wrote(reply.Revision, c.Began)
	}
	return reply, err
}
