package authtoken

import (
	"encoding/base64"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

// etcd's simple tokens do not say whose they are, so a proxy may hand one out with the name attached.
// Format 1 is the token, nameMark, and the name in base64url. No token of etcd's has that mark, and the
// name adds no dot, by which JWTs are told.
//
// On the way to etcd the two travel apart. etcd ignores the name, and an upper tier joins them again.
const (
	nameMark = "~1~"
	nameKey  = "caddy-etcd-user"
)

// WithName attaches a user's name to a token, in place of any that it has.
func WithName(token, user string) string {
	return Bare(token) + nameMark + base64.RawURLEncoding.EncodeToString([]byte(user))
}

// Bare returns a token as etcd made it.
func Bare(token string) string {
	bare, _, _ := strings.Cut(token, nameMark)
	return bare
}

// NameIn returns the name that is attached to a token, or "". That is only its holder's word.
func NameIn(token string) string {
	_, encoded, _ := strings.Cut(token, nameMark)
	name, err := base64.RawURLEncoding.DecodeString(encoded)
	if err != nil {
		return ""
	}
	return string(name)
}

// Put makes token the only one in metadata that is bound for etcd. If it is empty there is none.
func Put(md metadata.MD, token string) {
	delete(md, rpctypes.TokenFieldNameGRPC)
	delete(md, rpctypes.TokenFieldNameSwagger)
	delete(md, nameKey)
	bare, name, named := strings.Cut(token, nameMark)
	if token != "" {
		md[rpctypes.TokenFieldNameGRPC] = []string{bare}
	}
	if named {
		md[nameKey] = []string{name}
	}
}
