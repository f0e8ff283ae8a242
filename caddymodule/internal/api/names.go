package api

import (
	"net/http"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A client's name never comes from its own word, or one could use up another's allowance. So the
// user in a JWT from elsewhere counts only once etcd has accepted that token.
//
// Limits and the audit log need the name before the call, so for them etcd is asked first. Otherwise
// a watch or a KV call spares etcd that question: it starts under the name that it would have without
// the token, and etcd's answer to the call itself shows whether the token is good.

// An Origin is what the HTTP server knows of where a request comes from.
type Origin struct {
	account.Entrance
	// IP is empty if the client has none.
	IP string
}

// nameOf says who a caller is. It also returns the caller's JWT if that is left to the call to prove.
func (h *Handler) nameOf(op *operation, r *http.Request, from Origin) (_ account.Name, unproven *claim) {
	call := op.call
	book, who := &h.cluster.Clients, upstream.CredentialOf(call.Context(), call.Metadata())
	user := who.User()
	if user != "" && !h.cluster.Upstream.Reserves(call.Context(), who, call.Method(), op.method.shape != Unary) {
		return account.NameOf(account.User, user), nil
	}
	if who.Token() != "" {
		if user, known := book.Logins.Find(who.Token()); known {
			return user, nil
		}
	}
	name := nameWithoutUser(r, from)
	if !who.HasJWT() || !book.MayDoubt(name) {
		return name, nil
	}
	c := &claim{handler: h, call: call, token: who.Token(), bearer: name, by: from.Entrance}
	provesItself := call.Method() == pb.Watch_Watch_FullMethodName ||
		strings.HasPrefix(call.Method(), kvService) && call.Method() != pb.KV_Compact_FullMethodName
	if provesItself && !from.Policy.Limits() && h.opts.Audit == AuditNothing {
		return name, c
	}
	if user, ok := c.ask(nil, nil); ok {
		return user, nil
	}
	return name, nil
}

func nameWithoutUser(r *http.Request, from Origin) account.Name {
	switch {
	case r.TLS != nil && len(r.TLS.VerifiedChains) > 0 && r.TLS.VerifiedChains[0][0].Subject.CommonName != "":
		return account.NameOf(account.Cert, r.TLS.VerifiedChains[0][0].Subject.CommonName)
	case from.IP != "":
		return account.NameOf(account.IP, from.IP)
	}
	return account.IP + account.Local
}

// A claim is a JWT that etcd is not known to accept.
type claim struct {
	handler *Handler
	call    *rpc.Stream
	token   string
	// bearer is the client's name without the token.
	bearer account.Name
	by     account.Entrance
	asked  bool
}

// ask asks etcd whether the token may read a range, or any if key is empty.
func (c *claim) ask(key, end []byte) (account.Name, bool) {
	return c.learn(c.handler.cluster.Auth.UserOf(c.call.Context(), c.token, key, end))
}

// answered is told the outcome of a KV call.
func (c *claim) answered(outcome error) {
	c.learn(c.handler.cluster.Auth.UserIfAccepted(c.token, outcome))
}

func (c *claim) learn(user string, accepted bool) (account.Name, bool) {
	name := account.NameOf(account.User, user)
	if accepted {
		c.handler.cluster.Clients.Logins.Add(c.token, name)
	} else {
		c.handler.cluster.Clients.Doubted(c.bearer)
	}
	return name, accepted
}

// Request moves a watch stream to its user's account, before anything is sent on it. The question is
// the one that its first watch would ask anyway.
func (c *claim) Request(key, end []byte) {
	if c.asked {
		return
	}
	c.asked = true
	if user, ok := c.ask(key, end); ok {
		account.Of(c.call).Reopen(user, c.by)
	}
}

// noteLogin is the filter that learns whose a new token is.
func (h *Handler) noteLogin(user string) filter {
	return func(msg []byte) ([]byte, error) {
		var resp pb.AuthenticateResponse
		if proto.Unmarshal(msg, &resp) == nil && resp.Token != "" {
			h.cluster.Clients.Logins.Add(resp.Token, account.NameOf(account.User, user))
		}
		return msg, nil
	}
}
