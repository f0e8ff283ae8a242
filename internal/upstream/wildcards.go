package upstream

import (
	"cmp"
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"math"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/auth"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/recent"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// An issuer lets a caller act as the etcd user of its certificate's name. Where only a wildcard
// matched that name, the operator has not chosen the user, so two kinds of user are reserved, and
// their callers are anonymous: the proxy's own, and any with the root role.
//
// The proxy's user may not read other users' roles, and a UserGet would cost a raft entry. So the
// question is put as the user itself: a HashKV at a revision that cannot exist. etcd looks for the
// root role first, and reads nothing. No call is made as the user until etcd has refused that.

// nameCheckLife is how long a check is used, counted from before the question.
const nameCheckLife = time.Second

// ImpossibleRevision marks a request that only asks whether it is allowed. A proxy passes that on to
// etcd, so that no tier adds to the age of the answer.
const ImpossibleRevision = math.MaxInt64

// nameChecks has the latest checks of the names that wildcards matched. No check is made under its lock.
type nameChecks struct {
	conns     *connections
	readiness *readiness
	facts     *facts
	log       *zap.Logger
	// cfg says who the proxy's own user is.
	cfg atomic.Pointer[Config]

	mu sync.Mutex
	// latest is emptied when it holds maxCertifiedPools.
	latest map[Identity]*checkedName
	// ownName is what the proxy's certificate said when it could last be read.
	ownName *string
}

type checkedName struct {
	recent.Answer[nameCheck]
	// logged is whether the log has called it reserved, since it last was not.
	logged atomic.Bool
}

type nameCheck struct {
	askedAt  time.Time
	reserved bool
	err      error
}

func (n *nameChecks) of(id Identity) *checkedName {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.latest == nil || len(n.latest) >= maxCertifiedPools {
		n.latest = map[Identity]*checkedName{}
	}
	if n.latest[id] == nil {
		n.latest[id] = new(checkedName)
	}
	return n.latest[id]
}

// ForgetRoles is for a change to etcd's users or roles.
func (n *nameChecks) ForgetRoles() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.latest = nil
}

// administers reports whether a method is of a service with which root could do lasting harm, such
// as to give itself a password. Those get no answer from memory.
func administers(method string) bool {
	service, _, _ := strings.Cut(strings.TrimPrefix(method, "/etcdserverpb."), "/")
	return service == "Auth" || service == "Cluster" || service == "Maintenance" || method == pb.KV_Compact_FullMethodName
}

// Reserves reports whether a call for who will be anonymous, although who has an identity. It is
// only for naming the caller, and is false if etcd does not answer promptly.
func (n *nameChecks) Reserves(ctx context.Context, who Credential, method string) bool {
	if !who.hasIdentity() || !who.identity.Value().ByWildcard || n.readiness.Fault() != nil {
		return false
	}
	ctx, cancel := wake.Briefly(ctx, nameCheckLife)
	defer cancel()
	reserved, _ := n.reserved(ctx, certifiedKey(who.identity.Value(), classOf(method, false)), false)
	return reserved
}

// reserved reports whether a call for the pool of key must be anonymous instead.
func (n *nameChecks) reserved(ctx context.Context, key poolKey, afresh bool) (bool, error) {
	if !key.identity.ByWildcard {
		return false, nil
	}
	name, arrived := n.of(key.identity), time.Now()
	for maxAge := nameCheckLife; ; maxAge = 0 {
		check, err := name.Get(ctx, maxAge, func(ctx context.Context) nameCheck { return n.check(ctx, key, name) })
		if err != nil {
			return false, cmp.Or(status.FromContextError(ctx.Err()).Err(), err)
		}
		age := arrived.Sub(check.askedAt)
		stillGood := check.err == nil && !afresh && age < nameCheckLife
		if age <= 0 || stillGood {
			return check.reserved, check.err
		}
	}
}

func (n *nameChecks) check(ctx context.Context, key poolKey, name *checkedName) nameCheck {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	check := nameCheck{askedAt: time.Now()}
	check.reserved, check.err = n.isOwnUser(key.identity.User)
	if check.err == nil && !check.reserved {
		check.reserved, check.err = n.hasRootRole(ctx, key)
	}
	if !name.logged.Swap(check.reserved) && check.reserved {
		n.log.Warn("a certificate that only a wildcard matches is named as the proxy's user, or as one with the root role, "+
			"so its callers are anonymous; to let them in, give identity the name in full", zap.String("name", key.identity.User))
	}
	return check
}

// isOwnUser knows the proxy by its username, and by the name in its certificate.
func (n *nameChecks) isOwnUser(name string) (bool, error) {
	cfg := n.cfg.Load()
	username, certFile := cfg.Username, cfg.TLS.Cert
	if name == username || certFile == "" {
		return name == username, nil
	}
	commonName, err := commonNameIn(certFile)

	n.mu.Lock()
	defer n.mu.Unlock()
	// The file may be in the middle of a rotation.
	if err == nil {
		n.ownName = &commonName
	}
	if n.ownName == nil {
		return false, status.Error(codes.Unavailable, "etcd_proxy: the proxy's own certificate cannot be read; check cert in its tls block")
	}
	return name == *n.ownName, nil
}

func commonNameIn(certFile string) (string, error) {
	text, err := os.ReadFile(certFile)
	if err != nil {
		return "", err
	}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		leaf, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return "", err
		}
		return leaf.Subject.CommonName, nil
	}
	return "", errors.New("it holds no PEM certificate")
}

// hasRootRole asks on the connection that the call itself will need, and so opens no other.
func (n *nameChecks) hasRootRole(ctx context.Context, key poolKey) (bool, error) {
	_, err := pb.NewMaintenanceClient(n.conns.pool(key)).HashKV(ctx, &pb.HashKVRequest{Revision: ImpossibleRevision})
	switch {
	case Is(err, rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCUserNotFound, rpctypes.ErrGRPCUserEmpty),
		// Older releases word the refusals of this service so.
		Is(err, auth.ErrPermissionDenied, auth.ErrUserNotFound, auth.ErrUserEmpty):
		return false, nil
	case err == nil, Is(err, rpctypes.ErrGRPCFutureRev):
		authOff := time.Since(n.facts.AuthOffAt()) < nameCheckLife || n.facts.AskAuth(ctx) == AuthOff
		return !authOff, nil
	}
	return false, err
}

var errNowReserved = status.Error(codes.Unavailable, "etcd_proxy: the certificate's user has been given the root role, which a wildcard does not pass on")

// maxRenewed bounds the leases that a wildcardStream remembers.
const maxRenewed = 64

// A wildcardStream checks its user's name before each request, since etcd judges each by the roles
// that the user has then. To renew a lease again needs no check, which would cost etcd more than the
// renewal: the user could do that without the root role, or the stream would have ended.
type wildcardStream struct {
	grpc.ClientStream
	reserved func() (bool, error)
	renewed  map[int64]bool
	// ctx is the stream's.
	ctx context.Context
	end context.CancelCauseFunc
}

func (s wildcardStream) SendMsg(m any) error {
	renewal, renews := m.(*pb.LeaseKeepAliveRequest)
	if renews && s.renewed[renewal.ID] {
		return s.ClientStream.SendMsg(m)
	}
	reserved, err := s.reserved()
	if reserved {
		err = errNowReserved
	}
	if err != nil {
		s.end(err)
		return io.EOF // As in gRPC, the reason comes from RecvMsg.
	}
	if renews && len(s.renewed) < maxRenewed {
		s.renewed[renewal.ID] = true
	}
	return s.ClientStream.SendMsg(m)
}

func (s wildcardStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	if err == nil {
		return nil
	}
	defer s.end(nil)
	cause := context.Cause(s.ctx)
	if _, isStatus := status.FromError(cause); cause != nil && isStatus {
		return cause
	}
	return err
}
