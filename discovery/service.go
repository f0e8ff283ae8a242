// Package discovery is a service through which the members of a new etcd cluster
// find each other, and the client by which a proxy finds them.
//
// Its names are for this module's own packages.
package discovery

import (
	"context"
	"errors"
	"hash/maphash"
	"net/http"
	"net/netip"
	"regexp"
	"strings"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"

	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	// maxRequest bounds a gRPC message or a form: a registration, escaped.
	maxRequest    = 8 << 10
	sweepInterval = 10 * time.Second
)

// Options are a Service's settings. All must be set.
type Options struct {
	TokenTTL  time.Duration
	MaxSize   int
	MaxTokens int64
	// These two are for each client address.
	MaxRequestsPerMinute, MaxTokensPerMinute int
	// Finished is told what each request was, and how it ended.
	Finished func(operation, outcome string)
}

// A Service offers etcd's v3 and v2 discovery protocols to anonymous callers. It
// forwards nothing: it makes its own requests, about a token's own keys.
type Service struct {
	registry registry
	limits   *limits
	opts     Options
	log      *zap.Logger
}

// New returns a Service that keeps its tokens in the cluster behind up.
func New(up *upstream.Upstream, mirror *mirror.Mirror, watches *watchproxy.Proxy, opts Options, log *zap.Logger) *Service {
	return &Service{registry: registry{up, mirror, watches, &census{read: mirror.Read}}, opts: opts, log: log, limits: &limits{
		requestsPerMinute: opts.MaxRequestsPerMinute, tokensPerMinute: opts.MaxTokensPerMinute,
		seed: maphash.MakeSeed(), clients: map[uint64]*allowance{},
	}}
}

// Sweep erases expired tokens, and moves those of an older format, until ctx ends.
func (s *Service) Sweep(ctx context.Context) {
	interval := min(sweepInterval, max(s.opts.TokenTTL, time.Second))
	for wait := time.Duration(0); wake.Sleep(ctx, wait); {
		more, err := s.registry.sweep(ctx)
		if err == nil && !more {
			err = s.registry.upgradeAll(ctx)
		}
		switch {
		case upstream.Denied(err):
			s.explain(err)
			wait = interval
		case err != nil:
			wait = interval / 10
		case more:
			wait = interval / 100
		default:
			wait = interval
		}
	}
}

// nearToken also matches a token that was mistyped, which deserves an answer.
var nearToken = regexp.MustCompile(`^/([0-9a-fA-F]{16,64}(/.*)?|[^/]+/_config/size)$`)

// Claims reports whether r is for the service, and whether it may wait for long.
func Claims(r *http.Request) (ours, waits bool) {
	path := r.URL.Path
	if rpc.IsGRPC(r) {
		pkg, _, _ := strings.Cut(path, ".")
		return pkg == "/etcdserverpb" || pkg == "/v3lockpb" || pkg == "/v3electionpb" || path == healthCheck, path == watchMethod
	}
	query := r.URL.Query()
	return path == "/new" || path == "/health" || nearToken.MatchString(path), query.Has("wait") || query.Has("after")
}

// Serve answers a request that it Claims. base is the URL at which the service's routes start,
// with no trailing slash.
func (s *Service) Serve(w http.ResponseWriter, r *http.Request, client netip.Addr, base string) {
	allowed := s.limits.of(client)
	if rpc.IsGRPC(r) {
		rpc.Serve(w, r, maxRequest, func(call *rpc.Stream) error { return s.serveV3(call, allowed) })
		return
	}
	(&exchange{Service: s, w: w, r: r, base: base, allowed: allowed}).serve()
}

func (s *Service) register(ctx context.Context, tokenID, id, value string) (*token, member, error) {
	t, m, err := s.registry.register(ctx, tokenID, id, value)
	if t.Size > 0 {
		fields := []zap.Field{logToken(t), zap.String("value", t.quote(value))}
		if err != nil {
			s.log.Warn("refused a member", append(fields, zap.String("cause", t.quote(err.Error())))...)
		} else {
			s.log.Info("registered a member", fields...)
		}
	}
	return t, m, err
}

func (s *Service) free(ctx context.Context, tokenID, id string) (*token, member, error) {
	t, m, err := s.registry.free(ctx, tokenID, id)
	if err == nil {
		s.log.Info("freed a slot", logToken(t), zap.String("value", t.quote(m.Value)))
	}
	return t, m, err
}

// logToken gives only enough of a token to tell it apart, as it is a secret.
func logToken(t *token) zap.Field { return zap.String("token", t.ID[:6]+"…") }

// A verdict is how one kind of error is reported in each protocol.
type verdict struct {
	kind    error
	outcome string
	code    codes.Code
	status  int
	// v2Code is the nearest of etcd v2's error codes.
	v2Code int
}

var (
	verdicts = []verdict{
		{errNoToken, "not_found", codes.NotFound, http.StatusNotFound, 100},
		{errNoMember, "not_found", codes.NotFound, http.StatusNotFound, 100},
		{errInvalid, "invalid", codes.InvalidArgument, http.StatusBadRequest, 209},
		{errTaken, "duplicate", codes.AlreadyExists, http.StatusPreconditionFailed, 105},
		{errClash, "duplicate", codes.AlreadyExists, http.StatusConflict, 107},
		{errFull, "full", codes.FailedPrecondition, http.StatusConflict, 107},
		{errLimit, "limited", codes.ResourceExhausted, http.StatusTooManyRequests, 110},
		{errOutside, "refused", codes.PermissionDenied, http.StatusForbidden, 110},
		{errOrigin, "refused", codes.PermissionDenied, http.StatusForbidden, 110},
		{errMethod, "refused", codes.PermissionDenied, http.StatusMethodNotAllowed, 110},
	}
	errOutside     = errors.New("the request is not part of the discovery protocol")
	errMethod      = errors.New("the method is not part of the discovery protocol")
	errOrigin      = errors.New("no token was created")
	errEnded       = errors.New("the request was ended early; try again")
	errUnavailable = errors.New("the discovery service cannot reach its store; try again")
)

// finish counts a request, and returns what its caller may know of its error.
func (s *Service) finish(ctx context.Context, operation string, err error) (v verdict, shown error) {
	defer func() { s.opts.Finished(operation, v.outcome) }()
	if err == nil {
		return verdict{outcome: "ok"}, nil
	}
	for _, v := range verdicts {
		if errors.Is(err, v.kind) {
			return v, err
		}
	}
	if ctx.Err() != nil {
		// The caller has left, or the handler has. Every watch ends this way.
		return verdict{errEnded, "ended", codes.Unavailable, http.StatusServiceUnavailable, 300}, errEnded
	}
	s.explain(err)
	return verdict{errUnavailable, "unavailable", codes.Unavailable, http.StatusServiceUnavailable, 300}, errUnavailable
}

func (s *Service) explain(err error) {
	if upstream.Denied(err) {
		s.log.Error(`the proxy's credential may not keep tokens; grant it a role with readwrite on --prefix /_etcd/`, zap.Error(err))
	} else {
		s.log.Warn("a request failed", zap.Error(err))
	}
}
