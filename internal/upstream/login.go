package upstream

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

const (
	// refusalLife is how long a refused password is not sent again. Each try costs etcd a bcrypt.
	refusalLife = time.Second
	// loginTimeout is for an etcd that is short of CPU.
	loginTimeout = 30 * time.Second
	// loginIdle is how long an identity's login is kept while nobody uses it. It is below etcd's
	// default lifetime for a simple token, which each use starts again.
	loginIdle = 4 * time.Minute
	// maxLogins is how often an identity's call may find its token stale and get another. A JWT goes
	// stale with every change to a user or a role.
	maxLogins = 3
	// anyMember stands for the member in a login that goes wherever calls do.
	anyMember = 0
)

// A token is what one login gave. It never changes, so its address tells it from the next.
type token struct {
	// text is empty if auth was off.
	text string
	// renewAt is zero if the token does not say when it expires.
	renewAt time.Time
}

func newToken(text string) *token {
	t := &token{text: text}
	var claims jwt.RegisteredClaims
	// etcd has just made the token, and is the one to check it.
	_, _, err := jwt.NewParser().ParseUnverified(text, &claims)
	if err == nil && claims.ExpiresAt != nil {
		// A clock that is far ahead of etcd's must not make every call log in.
		t.renewAt = time.Now().Add(max(time.Second, time.Until(claims.ExpiresAt.Time)*2/3))
	}
	return t
}

// issued reports whether there is anything to send. t may be nil.
func (t *token) issued() bool { return t != nil && t.text != "" }

func (t *token) due() bool { return !t.renewAt.IsZero() && time.Now().After(t.renewAt) }

// A login is a user's password, and the token that all who act as that user share.
//
// Each login costs etcd a bcrypt, which it finishes even if the caller has gone, so an overloaded
// etcd would only get further behind with each new try. Hence at most one is under way at a member,
// it outlasts its caller, and those who waited for it take its token.
type login struct {
	user, password string
	// token is nil until the first login, and after it has been dropped.
	token atomic.Pointer[token]

	// semaphores has a chan struct{} for each member ID. With one for all, a frozen member could hold up the others.
	semaphores sync.Map
}

func (l *login) semaphoreAt(member uint64) chan struct{} {
	semaphore, _ := l.semaphores.LoadOrStore(member, make(chan struct{}, 1))
	return semaphore.(chan struct{})
}

// A loginRoute is a way to log in.
type loginRoute struct {
	member uint64
	// refusedAt is when the password was last refused on this way.
	refusedAt *atomic.Pointer[time.Time]
	logIn     func(context.Context) (*token, error)
}

// renew returns a token in place of old, which may be nil.
func (l *login) renew(ctx context.Context, old *token, route loginRoute) (*token, error) {
	semaphore := l.semaphoreAt(route.member)
	select {
	case semaphore <- struct{}{}:
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	var fresh *token
	done := make(chan error, 1)
	contain.Go(func() {
		defer func() { <-semaphore }()
		done <- contain.Do(func() (err error) {
			fresh, err = l.replace(context.WithoutCancel(ctx), old, route)
			return err
		})
	})
	select {
	case err := <-done:
		return fresh, err
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
}

// replace needs the route's semaphore.
func (l *login) replace(ctx context.Context, old *token, route loginRoute) (*token, error) {
	if latest := l.token.Load(); latest != nil && latest != old {
		return latest, nil
	}
	if at := route.refusedAt.Load(); at != nil && time.Since(*at) < refusalLife {
		return nil, rpctypes.ErrGRPCAuthFailed
	}
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	fresh, err := route.logIn(ctx)
	if err == nil {
		l.token.Store(fresh)
	} else if Is(err, rpctypes.ErrGRPCAuthFailed) {
		route.refusedAt.Store(new(time.Now()))
	}
	return fresh, err
}

// authenticate is the only place from which a configured password is sent.
func (l *login) authenticate(ctx context.Context, conn grpc.ClientConnInterface) (*token, error) {
	resp, err := pb.NewAuthClient(conn).Authenticate(asProxy(ctx, nil), &pb.AuthenticateRequest{Name: l.user, Password: l.password})
	if err != nil && !Is(err, rpctypes.ErrGRPCAuthNotEnabled) {
		return nil, err
	}
	return newToken(resp.GetToken()), nil
}

// logins has the proxy's own login, and one for each Identity with a password that is in use.
//
// They all belong to one history of the cluster. etcd does not refuse a simple token from a raft index
// that it has not reached, but waits for that index. So all are replaced whenever the cluster may have
// been restored; a connection that is already open keeps the login that it was dialled with.
type logins struct {
	log *zap.Logger
	own atomic.Pointer[login]

	mu sync.Mutex
	// identities is bounded by the config.
	identities map[Identity]*identityLogin
}

type identityLogin struct {
	login
	refusedAt atomic.Pointer[time.Time]
	// unreported is whether that refusal has yet to be logged.
	unreported atomic.Bool
	// usedAt is guarded by logins.mu.
	usedAt time.Time
}

// reset drops every token, and gives the proxy's own credential from now on.
func (l *logins) reset(user, password string) {
	l.own.Store(&login{user: user, password: password})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.identities = map[Identity]*identityLogin{}
}

// OwnCredential is the token that etcd last gave the proxy itself. It is anonymous if there is none, as
// with auth off or without a password.
func (l *logins) OwnCredential() Credential {
	if held := l.own.Load().token.Load(); held != nil {
		return ByToken(held.text)
	}
	return Credential{}
}

func (l *logins) dropIdleLogins(now time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.identities, func(_ Identity, known *identityLogin) bool { return now.Sub(known.usedAt) > loginIdle })
}

func (l *logins) of(id Identity) *identityLogin {
	l.mu.Lock()
	defer l.mu.Unlock()
	known := l.identities[id]
	if known == nil {
		known = &identityLogin{login: login{user: id.User, password: id.Password}}
		l.identities[id] = known
	}
	known.usedAt = time.Now()
	return known
}

// invokeAs has invoke make a call with id's token, and again if etcd finds that stale; see
// repeatable. Logins go on conn.
func (l *logins) invokeAs(ctx context.Context, id Identity, conn grpc.ClientConnInterface, invoke func(context.Context) error) error {
	for retries := maxLogins; ; retries-- {
		as := l.of(id)
		sent, err := l.tokenOf(ctx, as, conn)
		if err != nil {
			return err
		}
		err = invoke(withOnlyToken(ctx, sent.text))
		if !Stale(err) || retries == 0 {
			return err
		}
		as.token.CompareAndSwap(sent, nil)
	}
}

// tokenOf logs in if it must. While one caller renews a token that is due, others go on with it.
func (l *logins) tokenOf(ctx context.Context, as *identityLogin, conn grpc.ClientConnInterface) (*token, error) {
	held := as.token.Load()
	if held != nil && (!held.due() || len(as.semaphoreAt(anyMember)) > 0) {
		return held, nil
	}
	logIn := func(ctx context.Context) (*token, error) {
		fresh, err := as.authenticate(ctx, conn)
		if Is(err, rpctypes.ErrGRPCAuthFailed) {
			as.token.Store(nil)
			as.unreported.Store(true)
		} else if err != nil && held != nil {
			// The token is only due, and may be good for a while yet.
			return &token{held.text, time.Now().Add(refusalLife)}, nil
		}
		return fresh, err
	}
	fresh, err := as.renew(ctx, held, loginRoute{anyMember, &as.refusedAt, logIn})
	if as.unreported.Swap(false) {
		l.log.Error("etcd refused the password of an identity", zap.String("username", as.user))
	}
	return fresh, err
}
