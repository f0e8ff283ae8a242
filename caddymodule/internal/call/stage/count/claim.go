package count

import (
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// A claim is a JWT that etcd is not known to accept.
type claim struct {
	stage  *Stage
	stream *rpc.Stream
	token  string
	// bearer is the client's name without the token.
	bearer account.Name
	by     account.Entrance
	asked  bool
}

func (c *claim) ask(key, end []byte) (account.Name, bool) {
	return c.learn(c.stage.Tokens.UserOf(c.stream.Context(), c.token, key, end))
}

func (c *claim) learn(user string, accepted bool) (account.Name, bool) {
	name := account.NameOf(account.User, user)
	if accepted {
		c.stage.Clients.Logins.Add(c.token, name)
	} else {
		c.stage.Clients.Doubted(c.bearer)
	}
	return name, accepted
}

// proveByWatch moves a watch stream to its user's account, before anything is sent on it. The
// question is the one that its first watch would ask anyway.
func (c *claim) proveByWatch(key, end []byte) {
	if c.asked {
		return
	}
	c.asked = true
	if user, ok := c.ask(key, end); ok {
		account.Of(c.stream).Reopen(user, c.by)
	}
}
