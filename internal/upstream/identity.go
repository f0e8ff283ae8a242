package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
)

// ViaKey is the metadata that lists the proxies a request has passed, so that
// a proxy can refuse its own. A member may well advertise the proxy's address.
const ViaKey = "caddy-etcd-via"

// gatewayKey is the metadata by which etcd knows a call of its own JSON gateway, for which it
// ignores the name in the certificate. A proxy puts it on the calls of its anonymous callers.
const gatewayKey = "grpcgateway-accept"

// DisownsCertificate reports whether a request with these headers is made for somebody other than
// the holder of its client certificate, as by a lower tier for an anonymous caller.
func DisownsCertificate(header http.Header) bool { return len(header.Values(gatewayKey)) > 0 }

// OnBehalf returns a context whose calls carry a caller's metadata.
func OnBehalf(ctx context.Context, caller metadata.MD) context.Context {
	// Basic credentials must not go on, and a name must be taken off its token.
	token, found := authtoken.In(caller)
	if len(caller[rpctypes.TokenFieldNameSwagger]) > 0 || authtoken.Bare(token) != token {
		caller = caller.Copy()
		if found {
			token = cmp.Or(token, InvalidToken)
		}
		authtoken.Put(caller, token)
	}
	return metadata.NewOutgoingContext(ctx, sendable(caller))
}

// sendable returns md without what gRPC's server accepts and its client refuses to send. Such a
// name is left out, and such a value is made printable. md itself is not changed.
func sendable(md metadata.MD) metadata.MD {
	var mended metadata.MD
	for name, values := range md {
		badName := strings.ContainsFunc(name, func(r rune) bool {
			return (r < 'a' || r > 'z') && (r < '0' || r > '9') && r != '-' && r != '_' && r != '.'
		})
		badValue := !strings.HasSuffix(name, "-bin") && slices.ContainsFunc(values, func(v string) bool { return strings.Map(printable, v) != v })
		if !badName && !badValue {
			continue
		}
		if mended == nil {
			mended = md.Copy()
		}
		for i, v := range values {
			mended[name][i] = strings.Map(printable, v)
		}
		if badName {
			delete(mended, name)
		}
	}
	if mended == nil {
		return md
	}
	return mended
}

// RequiresLeader reports whether a caller wants to be told of a lost leader.
func RequiresLeader(md metadata.MD) bool {
	v := md[rpctypes.MetadataRequireLeaderKey]
	return len(v) > 0 && v[0] == rpctypes.MetadataHasLeader
}

// Is reports whether err is one of etcd's errors. It compares text, because
// grpc-proxy loses the code and a watch's cancel reason never had one.
func Is(err error, targets ...error) bool {
	return err != nil && slices.ContainsFunc(targets, func(target error) bool {
		return strings.HasSuffix(err.Error(), status.Convert(target).Message())
	})
}

// Denied reports whether err is about who asked, and so proves that etcd
// answered.
func Denied(err error) bool {
	return Stale(err) || Is(err, rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCAuthFailed)
}

// Stale reports whether a new token might help.
func Stale(err error) bool {
	return Is(err, rpctypes.ErrGRPCInvalidAuthToken, rpctypes.ErrGRPCAuthOldRevision, rpctypes.ErrGRPCUserEmpty)
}

// A viaStamp adds the proxy's own metadata to each request, after gRPC has
// made its connection.
type viaStamp struct {
	id string
	// named is whether the connection's certificate has a name; see fileCredentials.
	named *atomic.Bool
	// certified is whether it has the proxy's certificate at all, and login is the proxy's own.
	certified bool
	login     *login
}

// lendsRights reports whether etcd would give a call with no token any right for the certificate's
// sake. One without a name still passes for logged in, which matters once auth is on.
func (v viaStamp) lendsRights() bool {
	return v.named.Load() || v.certified && v.login.token.Load().issued()
}

func (v viaStamp) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	stamp := map[string]string{ViaKey: v.id}
	if v.lendsRights() && ctx.Value(ownCallKey{}) == nil {
		// This stops etcd from taking an anonymous caller for the proxy. etcd
		// logs each use, so it is sent only when it matters.
		md, _ := metadata.FromOutgoingContext(ctx)
		if token, _ := authtoken.In(md); token == "" {
			stamp[gatewayKey] = "*/*"
		}
	}
	return stamp, nil
}

func (viaStamp) RequireTransportSecurity() bool { return false }

// ErrCredential marks a fault that only a change of credential or role mends.
var ErrCredential = errors.New("the proxy's credential is not enough")

// Explain turns etcd's refusal to show the proxy what it mirrors into advice.
// Other errors are returned as they are.
func (l *Link) Explain(err error) error {
	if err == nil {
		return nil
	}
	user, prefix := l.user, l.choice.confinedTo()
	switch {
	case Is(err, rpctypes.ErrGRPCAuthFailed):
		return fmt.Errorf("%w: etcd refused the password of user %q", ErrCredential, user)
	case Is(err, rpctypes.ErrGRPCUserEmpty) && user == "":
		return fmt.Errorf(`%w: etcd has auth on; set username and password to a user with read on --prefix %q`, ErrCredential, prefix)
	case Is(err, rpctypes.ErrGRPCPermissionDenied):
		who := fmt.Sprintf("user %q", user)
		if user == "" {
			who = "the user that the client certificate names"
		}
		what := "the whole keyspace"
		if prefix != "" {
			what = "all of mirror_prefix"
		}
		return fmt.Errorf(`%w: %s may not read %s; grant it a role with read on --prefix %q`, ErrCredential, who, what, prefix)
	}
	return err
}
