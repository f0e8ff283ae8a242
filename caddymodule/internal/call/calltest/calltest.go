// Package calltest runs stages in process, in front of a handler that stands in for etcd.
package calltest

import (
	"context"
	"net/http"
	"net/http/httptest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
	"github.com/caddyetcd/caddy-etcd/internal/moving"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// Caller is the name of every call that Conn opens an account for.
const Caller account.Name = "ip:192.0.2.1"

// A Bench is what surrounds the stages. The zero value has no limits and no namespace.
type Bench struct {
	Clients   account.Book
	Limit     account.Limit
	Namespace keyspace.Namespace
	// Connection and Moving may be nil.
	Connection *account.Connection
	Moving     *moving.Connection
}

// Conn is Bare for stages that need an account and a decoded request.
func (b *Bench) Conn(last call.Handler, stages ...call.Stage) grpc.ClientConnInterface {
	return b.Bare(last, append([]call.Stage{prepare{b}}, stages...)...)
}

// Bare returns a connection whose calls go through the stages to last, within a budget of 1 MiB.
func (b *Bench) Bare(last call.Handler, stages ...call.Stage) grpc.ClientConnInterface {
	rules, _ := account.NewRules([]account.Rule{{Limit: b.Limit}}) // It names no client.
	policy := new(account.Policy)
	policy.Store(rules)
	inFlight := budget.New(1<<20, status.Error(codes.ResourceExhausted, "the budget is full"))
	return rpc.Local{Limit: 4 << 20, Handler: func(stream *rpc.Stream) error {
		r := httptest.NewRequest(http.MethodPost, "http://proxy.test:2379"+stream.Method(), nil)
		r.Header.Set("Content-Type", "application/grpc")
		c := call.New(stream, r, call.Origin{Entrance: account.Entrance{Policy: policy, Connection: b.Connection}, Conn: b.Moving, IP: "192.0.2.1"}, inFlight)
		defer c.Close()
		reply, err := call.Chain(c.Method, stages, last)(stream.Context(), c)
		if err != nil {
			return err
		}
		return c.Send(reply)
	}}
}

type prepare struct{ *Bench }

func (prepare) Concerns(*call.Method) bool { return true }

func (p prepare) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	c.Account, c.Namespace = p.Clients.Open(c.Stream, Caller, c.Caller.Entrance, 0), p.Namespace
	if p.Namespace != "" {
		c.Leases = leaseid.SpaceOf(p.Namespace)
	}
	if c.Method.Shape == call.Duplex {
		return next(ctx, c)
	}
	if err := c.Receive(); err != nil {
		return nil, err
	}
	if err := c.Decode(); err != nil {
		return nil, err
	}
	return next(ctx, c)
}

// Etcd returns a handler that gives answer each request as etcd would get it. A nil answer is an
// empty reply.
func Etcd(answer func(context.Context, proto.Message) (proto.Message, error)) call.Handler {
	return func(ctx context.Context, c *call.Call) (*call.Reply, error) {
		encoded, err := c.Encode()
		if err != nil || c.Method == call.Other {
			return nil, err
		}
		c.Sent = true
		req := c.Method.Request.New().Interface()
		if err := proto.Unmarshal(encoded, req); err != nil {
			return nil, err
		}
		resp, err := answer(ctx, req)
		if err != nil {
			return nil, err
		}
		return call.Paged(c.Method, call.Page(resp)), nil
	}
}

// Answers returns a handler that gives every call the same reply.
func Answers(resp proto.Message) call.Handler {
	return Etcd(func(context.Context, proto.Message) (proto.Message, error) { return resp, nil })
}
