// Package authtoken knows where a caller can put its etcd token, and which one counts.
package authtoken

import (
	"net/http"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// In returns the token that etcd would read from md: the first under "token", or else the first
// under "authorization". An empty token is found too, because etcd refuses it as invalid, and does
// not take its sender for anonymous.
func In(md metadata.MD) (token string, found bool) {
	if tokens := md[rpctypes.TokenFieldNameGRPC]; len(tokens) > 0 {
		if names := md[nameKey]; len(names) > 0 {
			return Bare(tokens[0]) + nameMark + names[0], true
		}
		return tokens[0], true
	}
	for _, value := range md[rpctypes.TokenFieldNameSwagger] {
		if isToken(value) {
			return value, true
		}
	}
	return "", false
}

// isToken is false of an Authorization with Basic credentials, which are for Caddy's basic_auth.
func isToken(authorization string) bool {
	scheme, _, hasCredentials := strings.Cut(authorization, " ")
	return !hasCredentials || !strings.EqualFold(scheme, "Basic")
}

// Headers returns the canonical names of the headers in which r has a token, whether r is gRPC,
// JSON or the start of a WebSocket.
func Headers(r *http.Request) (names []string) {
	add := func(name string, holdsToken bool) {
		if holdsToken && len(r.Header[name]) > 0 {
			names = append(names, name)
		}
	}
	add("Token", rpc.IsGRPC(r))
	add("Grpc-Metadata-Token", true)
	for _, name := range []string{"Authorization", "Grpc-Metadata-Authorization"} {
		add(name, slices.ContainsFunc(r.Header[name], isToken))
	}
	_, inProtocols := inSubprotocols(r)
	add("Sec-Websocket-Protocol", inProtocols)
	if strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		_, err := r.Cookie(cookieName)
		add("Cookie", err == nil)
	}
	return names
}

// A browser cannot set the headers of a WebSocket. It puts its token in a cookie, or in the list
// of subprotocols, after Subprotocol.
const (
	Subprotocol = "Bearer"
	cookieName  = "token"
)

// OfWebSocket returns the Authorization that etcd would make of an upgrade's cookie or subprotocols.
func OfWebSocket(r *http.Request) (authorization string, found bool) {
	if cookie, err := r.Cookie(cookieName); err == nil {
		return "Bearer " + cookie.Value, true
	}
	if token, found := inSubprotocols(r); found {
		return "Bearer " + token, true
	}
	return "", false
}

func inSubprotocols(r *http.Request) (token string, found bool) {
	_, token, found = strings.Cut(r.Header.Get("Sec-Websocket-Protocol"), Subprotocol+",")
	return strings.TrimSpace(token), found
}
