package upstream

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
)

// A fakeAuth is an etcd whose logins take 100 ms, and that takes only the last token which it gave.
type fakeAuth struct {
	mu sync.Mutex
	// refusal is its answer to a login, unless nil.
	refusal error
	// life, unless 0, makes its tokens JWTs.
	life   time.Duration
	valid  string
	logins int
}

func (e *fakeAuth) answer(ctx context.Context, method string) (_ proto.Message, err error) {
	if method == pb.Auth_Authenticate_FullMethodName {
		time.Sleep(100 * time.Millisecond)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if method != pb.Auth_Authenticate_FullMethodName {
		md, _ := metadata.FromOutgoingContext(ctx)
		if sent, _ := authtoken.In(md); sent != e.valid {
			return nil, rpctypes.ErrGRPCInvalidAuthToken
		}
		return new(pb.RangeResponse), nil
	}
	e.logins++
	if e.refusal != nil {
		return nil, e.refusal
	}
	e.valid = fmt.Sprint("token.", e.logins)
	if e.life != 0 {
		claims := jwt.RegisteredClaims{ExpiresAt: jwt.NewNumericDate(time.Now().Add(e.life))}
		e.valid, err = jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString([]byte("key"))
	}
	return &pb.AuthenticateResponse{Token: e.valid}, err
}

func (e *fakeAuth) read(ctx context.Context) error {
	_, err := pb.NewKVClient(fakeConn{answer: e.answer}).Range(ctx, cheapestRead())
	return err
}

// asIdentity returns a read that logs in as an identity does.
func (e *fakeAuth) asIdentity(log *zap.Logger) func(context.Context) error {
	l := &logins{log: log}
	l.reset("", "")
	return func(ctx context.Context) error {
		return l.invokeAs(ctx, Identity{User: "ann", Password: "secret"}, fakeConn{answer: e.answer}, e.read)
	}
}

// asProxy returns a read that logs in as the proxy does.
func (e *fakeAuth) asProxy(allowed bool) func(context.Context) error {
	own := newOwnConn(fakeConn{answer: e.answer}, &login{user: "proxy", password: "secret"}, new(address))
	own.answeredBy(1, allowed)
	return func(ctx context.Context) error {
		_, err := pb.NewKVClient(own).Range(ctx, cheapestRead())
		return err
	}
}

// forBothLogins runs a test for the proxy's own login, and for an identity's.
func forBothLogins(t *testing.T, test func(t *testing.T, etcd *fakeAuth, read func(context.Context) error)) {
	own, identity := &fakeAuth{valid: "unknown"}, &fakeAuth{valid: "unknown"}
	t.Run("proxy", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { test(t, own, own.asProxy(true)) })
	})
	t.Run("identity", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { test(t, identity, identity.asIdentity(zap.NewNop())) })
	})
}

func TestCallersShareOneLoginForEachStaleToken(t *testing.T) {
	forBothLogins(t, func(t *testing.T, etcd *fakeAuth, read func(context.Context) error) {
		for round := 1; round <= 2; round++ {
			var callers sync.WaitGroup
			for range 10 {
				callers.Go(func() { assert.NoError(t, read(t.Context())) })
			}
			callers.Wait()
			require.Equal(t, round, etcd.logins)
			etcd.valid = "revoked"
		}
	})
}

func TestARefusedPasswordIsNotSentAgainAtOnce(t *testing.T) {
	forBothLogins(t, func(t *testing.T, etcd *fakeAuth, read func(context.Context) error) {
		etcd.refusal = rpctypes.ErrGRPCAuthFailed
		require.ErrorIs(t, read(t.Context()), rpctypes.ErrGRPCAuthFailed)
		etcd.refusal = nil
		require.ErrorIs(t, read(t.Context()), rpctypes.ErrGRPCAuthFailed)
		require.Equal(t, 1, etcd.logins)
		time.Sleep(refusalLife)
		require.NoError(t, read(t.Context()))
	})
}

func TestALoginFollowsAuthOffAndOnAgain(t *testing.T) {
	forBothLogins(t, func(t *testing.T, etcd *fakeAuth, read func(context.Context) error) {
		require.NoError(t, read(t.Context()))
		etcd.refusal, etcd.valid = rpctypes.ErrGRPCAuthNotEnabled, ""
		require.NoError(t, read(t.Context()))
		require.NoError(t, read(t.Context()))
		require.Equal(t, 2, etcd.logins)
		etcd.refusal, etcd.valid = nil, "unknown"
		require.NoError(t, read(t.Context()))
	})
}

func TestAConnectionThatIsNotTrustedGetsNoPassword(t *testing.T) {
	etcd := &fakeAuth{valid: "unknown"}
	require.ErrorIs(t, etcd.asProxy(false)(t.Context()), rpctypes.ErrGRPCInvalidAuthToken)
	require.Zero(t, etcd.logins)
}

func TestAnIdentitysJWTIsRenewedEarlyAndKeptIfThatFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logged := observer.New(zap.ErrorLevel)
		etcd := &fakeAuth{life: time.Minute}
		read := etcd.asIdentity(zap.New(core))
		require.NoError(t, read(t.Context()))
		time.Sleep(45 * time.Second)

		etcd.refusal = rpctypes.ErrGRPCNoLeader
		require.NoError(t, read(t.Context()))
		require.NoError(t, read(t.Context()))
		require.Equal(t, 2, etcd.logins)

		time.Sleep(2 * refusalLife)
		etcd.refusal = rpctypes.ErrGRPCAuthFailed
		require.ErrorIs(t, read(t.Context()), rpctypes.ErrGRPCAuthFailed)
		require.ErrorIs(t, read(t.Context()), rpctypes.ErrGRPCAuthFailed, "a refused password ends its token")
		require.Equal(t, 1, logged.Len())
	})
}
