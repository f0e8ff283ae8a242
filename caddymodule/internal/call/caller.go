package call

import (
	"net/http"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An Origin is what the HTTP server knows of where a request comes from.
type Origin struct {
	account.Entrance
	// IP is empty if the client has none.
	IP string
}

// A Caller is who makes a call. Its name is that of the call's Account.
type Caller struct {
	Origin
	// Credential is who it is to etcd.
	Credential upstream.Credential
	// certified is the name in its verified certificate, if any.
	certified string
}

func callerOf(stream *rpc.Stream, r *http.Request, from Origin) Caller {
	caller := Caller{Origin: from, Credential: upstream.CredentialOf(stream.Context(), stream.Metadata())}
	if r.TLS != nil && len(r.TLS.VerifiedChains) > 0 {
		caller.certified = r.TLS.VerifiedChains[0][0].Subject.CommonName
	}
	return caller
}

// Bearer is the caller's name for as long as it is not known to be a user.
func (c *Caller) Bearer() account.Name {
	switch {
	case c.certified != "":
		return account.NameOf(account.Cert, c.certified)
	case c.IP != "":
		return account.NameOf(account.IP, c.IP)
	}
	return account.IP + account.Local
}
