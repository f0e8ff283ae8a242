package upstream

import (
	"context"
	"maps"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

const (
	// sessionIdle is how long a login that nobody uses is kept. It is below etcd's default
	// lifetime for a simple token, which each use starts again.
	sessionIdle = 4 * time.Minute
	// maxLogins is how often one call may find its token stale and get another. A JWT goes stale
	// with every change to a user or a role.
	maxLogins = 3
)

// A session is the login of an Identity that has a password, which all its callers share. Its
// calls go on the same connections as those that bring their own tokens.
type session struct {
	id Identity
	// current is nil until the first login, and after its token has gone stale.
	current atomic.Pointer[ticket]
	// loggingIn guards refusedAt.
	loggingIn turn
	refusedAt time.Time
	// usedAt is guarded by Upstream.mu.
	usedAt time.Time
}

// A ticket is what one login gave. Its token is empty if auth was off.
type ticket struct {
	token string
	// renewAt is zero if the token does not say when it expires.
	renewAt time.Time
}

func newTicket(token string) *ticket {
	t := &ticket{token: token}
	var claims jwt.RegisteredClaims
	// etcd has just made the token, and is the one to check it.
	if _, _, err := jwt.NewParser().ParseUnverified(token, &claims); err == nil && claims.ExpiresAt != nil {
		// A clock that is far ahead of etcd's must not make every call log in.
		t.renewAt = time.Now().Add(max(time.Second, time.Until(claims.ExpiresAt.Time)*2/3))
	}
	return t
}

func (t *ticket) due() bool { return !t.renewAt.IsZero() && time.Now().After(t.renewAt) }

func (u *Upstream) sessionOf(id Identity) *session {
	u.mu.Lock()
	defer u.mu.Unlock()
	s := u.sessions[id]
	if s == nil {
		s = &session{id: id, loggingIn: make(turn, 1)}
		u.sessions[id] = s
	}
	s.usedAt = time.Now()
	return s
}

// dropIdleSessions needs u.mu.
func (u *Upstream) dropIdleSessions(now time.Time) {
	maps.DeleteFunc(u.sessions, func(_ Identity, s *session) bool { return now.Sub(s.usedAt) > sessionIdle })
}

// ticketOf logs in if it must. While one caller renews a token that is due, others go on with it.
func (u *Upstream) ticketOf(ctx context.Context, s *session) (*ticket, error) {
	known := s.current.Load()
	if known != nil && (!known.due() || len(s.loggingIn) > 0) {
		return known, nil
	}
	var next *ticket
	err := s.loggingIn.take(ctx, func(ctx context.Context) (err error) {
		next, err = u.replaceTicket(ctx, s, known)
		return err
	})
	if err != nil {
		return nil, err
	}
	return next, nil
}

// replaceTicket needs the session's turn.
func (u *Upstream) replaceTicket(ctx context.Context, s *session, known *ticket) (*ticket, error) {
	if latest := s.current.Load(); latest != nil && latest != known {
		return latest, nil
	}
	if time.Since(s.refusedAt) < refusalLife {
		return nil, rpctypes.ErrGRPCAuthFailed
	}

	var resp *pb.AuthenticateResponse
	err := caller{up: u}.start(ctx, poolKey{class: shortCalls}, func(c *conn, client grpc.ClientConnInterface) (err error) {
		defer c.release()
		resp, err = pb.NewAuthClient(client).Authenticate(asProxy(ctx, nil), &pb.AuthenticateRequest{Name: s.id.User, Password: s.id.Password})
		return err
	})
	switch {
	case err == nil, Is(err, rpctypes.ErrGRPCAuthNotEnabled):
	case Is(err, rpctypes.ErrGRPCAuthFailed):
		s.refusedAt = time.Now()
		s.current.Store(nil)
		u.log.Error("etcd refused the password of an identity", zap.String("username", s.id.User))
		return nil, err
	case known == nil:
		return nil, err
	default:
		// The token is only due, and may be good for a while yet.
		later := &ticket{known.token, time.Now().Add(refusalLife)}
		s.current.CompareAndSwap(known, later)
		return later, nil
	}
	fresh := newTicket(resp.GetToken())
	s.current.Store(fresh)
	return fresh, nil
}

// invokeAs logs in again and repeats a call that etcd has refused for its token; see repeatable.
func (u *Upstream) invokeAs(ctx context.Context, id Identity, invoke func(context.Context) error) error {
	for logins := 0; ; logins++ {
		s := u.sessionOf(id)
		t, err := u.ticketOf(ctx, s)
		if err != nil {
			return err
		}
		if err := invoke(withOnlyToken(ctx, t.token)); !Stale(err) || logins == maxLogins {
			return err
		}
		s.current.CompareAndSwap(t, nil)
	}
}

// onceAs is for a call that must not be repeated. It makes that with a token that etcd has just taken.
func (u *Upstream) onceAs(ctx context.Context, id Identity, invoke func(context.Context) error) error {
	var withToken context.Context
	err := u.invokeAs(ctx, id, func(ctx context.Context) error {
		anything := &pb.RangeRequest{Key: []byte(keyspace.Lowest), CountOnly: true, Serializable: true}
		err := caller{up: u}.invoke(ctx, poolKey{class: shortCalls}, pb.KV_Range_FullMethodName, anything, new(pb.RangeResponse), nil)
		if Stale(err) {
			return err
		}
		withToken = ctx
		return nil
	})
	if err != nil {
		return err
	}
	return invoke(withToken)
}

// repeatable reports whether a call that etcd has refused for its token can be made again.
//
// etcd judges the token of most calls before it does anything. But the lock and election services
// take several steps, and judge it at each: a Lock can be refused after it has queued a key and
// waited. That key is named after the lease, so a second try with the same lease takes up the place
// of the first. Without a lease, each try is granted one, and would wait behind the first's key.
func repeatable(method string, req any) bool {
	var leased interface {
		proto.Message
		GetLease() int64
	}
	switch method {
	case v3lockpb.Lock_Lock_FullMethodName:
		leased = new(v3lockpb.LockRequest)
	case v3electionpb.Election_Campaign_FullMethodName:
		leased = new(v3electionpb.CampaignRequest)
	default:
		return true
	}
	encoded, isBytes := req.([]byte)
	return isBytes && proto.Unmarshal(encoded, leased) == nil && leased.GetLease() != 0
}
