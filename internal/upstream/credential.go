package upstream

import (
	"cmp"
	"context"
	"strings"
	"unique"

	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
)

// An Identity is an etcd user as whom the proxy acts for some of its callers. It has either a
// password or an issuer.
type Identity struct {
	User, Password string
	Issuer         Issuer
	// ByWildcard says that the operator gave only a pattern for the user whom Issuer signs for.
	ByWildcard bool
}

type identityKey struct{}

// WithIdentity returns a context whose calls through Callers are made as id, unless they carry a token.
func WithIdentity(ctx context.Context, id Identity) context.Context {
	return context.WithValue(ctx, identityKey{}, unique.Make(id))
}

// KeepIdentity returns a context that has the identity of ctx, if any, and nothing else of it.
func KeepIdentity(ctx context.Context) context.Context {
	if id := ctx.Value(identityKey{}); id != nil {
		return context.WithValue(context.Background(), identityKey{}, id)
	}
	return context.Background()
}

// identityOf returns the identity as which a call is to be made, if there is one.
func identityOf(ctx context.Context) (Identity, bool) {
	if ctx.Value(identityKey{}) == nil {
		return Identity{}, false
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	if c := CredentialOf(ctx, md); c.hasIdentity() {
		return c.identity.Value(), true
	}
	return Identity{}, false
}

// A Credential is all that decides who a caller is to etcd. Equal ones have equal rights. The
// zero Credential is anonymous.
type Credential struct {
	token    string
	identity unique.Handle[Identity]
}

// CredentialOf returns the credential of a call with this context and metadata.
func CredentialOf(ctx context.Context, md metadata.MD) Credential {
	if token, found := authtoken.In(md); found {
		return Credential{token: cmp.Or(token, InvalidToken)}
	}
	id, _ := ctx.Value(identityKey{}).(unique.Handle[Identity])
	return Credential{identity: id}
}

// ByToken returns the credential of whoever holds token.
func ByToken(token string) Credential { return Credential{token: token} }

func (c Credential) hasIdentity() bool { return c.identity != unique.Handle[Identity]{} }

// Token is empty unless the credential is one. It is as etcd made it, with neither a leading "Bearer "
// nor a name attached.
func (c Credential) Token() string { return authtoken.Bare(strings.TrimPrefix(c.token, "Bearer ")) }

// Claims is the name that is attached to its token, if any.
func (c Credential) Claims() string { return authtoken.NameIn(c.token) }

// User is empty unless the credential is an Identity.
func (c Credential) User() string {
	if !c.hasIdentity() {
		return ""
	}
	return c.identity.Value().User
}

// LogsIn reports whether the proxy gets its tokens, so that a call refused as Stale can be made again.
func (c Credential) LogsIn() bool { return c.hasIdentity() && c.identity.Value().Password != "" }

// HasJWT reports whether its token is one that holds the revision of etcd's users and roles.
func (c Credential) HasJWT() bool { return strings.Count(c.Token(), ".") == 2 }

// Size is how many bytes keeping it may keep alive.
func (c Credential) Size() int { return len(c.token) }

// On returns a context whose calls carry the credential, and no other, and no other metadata.
func (c Credential) On(ctx context.Context) context.Context {
	md := metadata.MD{}
	authtoken.Put(md, strings.Map(printable, c.token))
	return metadata.NewOutgoingContext(context.WithValue(ctx, identityKey{}, c.identity), md)
}

// InvalidToken is one that etcd refuses.
const InvalidToken = string(inNoToken)

// inNoToken is a character that no valid token has. It stands for an empty token, and for what gRPC
// would refuse to send, so that etcd gets to judge those.
const inNoToken = '?'

func printable(r rune) rune {
	if r < ' ' || r > '~' {
		return inNoToken
	}
	return r
}

// withOnlyToken returns a context whose calls carry token, if that is not empty, in place of all
// that would have a say in who they are.
func withOnlyToken(ctx context.Context, token string) context.Context {
	md, ok := metadata.FromOutgoingContext(ctx)
	if !ok {
		md = metadata.MD{}
	}
	delete(md, gatewayKey)
	authtoken.Put(md, token)
	return metadata.NewOutgoingContext(ctx, md)
}
