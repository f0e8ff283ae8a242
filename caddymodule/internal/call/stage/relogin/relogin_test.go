package relogin

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const bcryptTime = 50 * time.Millisecond

// An etcd has simple tokens. A user's password is "right" until it is changed.
type etcd struct {
	sync.Mutex
	passwords map[string]string
	tokens    map[string]string
	revision  uint64
	authOff   bool
	// hidesRevision is true of a release that tells it only to root.
	hidesRevision bool
	// judge is the member that gets the calls with a token. Others go to member 1.
	judge uint64

	bcrypts, checks, busy, busiest int
	state                          State
}

func newEtcd() *etcd {
	return &etcd{passwords: map[string]string{}, tokens: map[string]string{}, revision: 1, judge: 1}
}

func (e *etcd) Own() grpc.ClientConnInterface { return e.Callers() }
func (e *etcd) Callers() grpc.ClientConnInterface {
	return new(calltest.Bench).Conn(calltest.Etcd(e.answer))
}

func (e *etcd) AskAuth(context.Context) upstream.AuthMode {
	if e.authOff {
		return upstream.AuthOff
	}
	return upstream.AuthOn
}

// change sets a password. A member that is sent a snapshot keeps the user's tokens.
func (e *etcd) change(user, password string, bySnapshot bool) {
	e.Lock()
	defer e.Unlock()
	e.passwords[user] = password
	e.revision++
	maps.DeleteFunc(e.tokens, func(_, owner string) bool { return owner == user && !bySnapshot })
}

func (e *etcd) answer(ctx context.Context, req proto.Message) (proto.Message, error) {
	if login, ok := req.(*pb.AuthenticateRequest); ok {
		return e.authenticate(login)
	}
	e.Lock()
	defer e.Unlock()
	header := &pb.ResponseHeader{ClusterId: 1, MemberId: 1}
	switch req.(type) {
	case *pb.AuthStatusRequest:
		if e.hidesRevision {
			return nil, rpctypes.ErrGRPCPermissionDenied
		}
		return &pb.AuthStatusResponse{Header: header, Enabled: !e.authOff, AuthRevision: e.revision}, nil
	case *pb.MemberListRequest:
		return &pb.MemberListResponse{Header: header}, nil
	}
	e.checks++
	md, _ := metadata.FromOutgoingContext(ctx)
	if !e.authOff && e.tokens[md["token"][0]] == "" {
		return nil, rpctypes.ErrGRPCInvalidAuthToken
	}
	header.MemberId = e.judge
	return &pb.TxnResponse{Header: header}, nil
}

func (e *etcd) authenticate(req *pb.AuthenticateRequest) (proto.Message, error) {
	e.Lock()
	defer e.Unlock()
	if e.authOff {
		return nil, rpctypes.ErrGRPCAuthNotEnabled
	}
	e.bcrypts++
	e.busy++
	e.busiest = max(e.busiest, e.busy)
	// The logins share two cores.
	const step = bcryptTime / 10
	for left := bcryptTime; left > 0; left -= step * 2 / time.Duration(max(2, e.busy)) {
		e.Unlock()
		time.Sleep(step)
		e.Lock()
	}
	e.busy--
	if req.Password != cmp.Or(e.passwords[req.Name], "right") {
		return nil, rpctypes.ErrGRPCAuthFailed
	}
	token := rand.Text() + ".1"
	e.tokens[token] = req.Name
	return &pb.AuthenticateResponse{Header: &pb.ResponseHeader{ClusterId: 1}, Token: token}, nil
}

func (e *etcd) login(ctx context.Context, user, password string) (string, error) {
	stage := Stage{State: &e.state, Etcd: e, Reuse: 30 * time.Second}
	client := pb.NewAuthClient(new(calltest.Bench).Conn(calltest.Etcd(e.answer), stage))
	// A fake clock would let a login arrive in the very instant of the last.
	time.Sleep(time.Microsecond)
	resp, err := client.Authenticate(ctx, &pb.AuthenticateRequest{Name: user, Password: password})
	return resp.GetToken(), err
}

func (e *etcd) mustLogin(t *testing.T, user string) string {
	t.Helper()
	token, err := e.login(t.Context(), user, "right")
	require.NoError(t, err)
	return token
}

// bubble runs a test on a fake clock.
func bubble(t *testing.T, test func(*testing.T, *etcd)) {
	synctest.Test(t, func(t *testing.T) { test(t, newEtcd()) })
}

func TestARepeatedLoginGetsTheSameTokenForAWhile(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		first := e.mustLogin(t, "alice")
		time.Sleep(20 * time.Second)
		require.Equal(t, first, e.mustLogin(t, "alice"))
		require.Equal(t, 1, e.bcrypts)
		time.Sleep(20 * time.Second)
		require.NotEqual(t, first, e.mustLogin(t, "alice"))
	})
}

func TestAPasswordThatHasChangedIsRefusedAtOnce(t *testing.T) {
	for _, user := range []string{"alice", "root"} {
		for _, c := range []struct{ bySnapshot, hidesRevision bool }{{false, false}, {false, true}, {true, false}, {true, true}} {
			bubble(t, func(t *testing.T, e *etcd) {
				e.hidesRevision = c.hidesRevision
				require.Equal(t, e.mustLogin(t, user), e.mustLogin(t, user))
				e.change(user, "new", c.bySnapshot)
				if c.bySnapshot {
					time.Sleep(maxGap)
				}
				_, err := e.login(t.Context(), user, "right")
				require.ErrorIs(t, err, rpctypes.ErrGRPCAuthFailed, "%s %+v", user, c)
			})
		}
	}
}

func TestATokenIsNotTakenOnTheWordOfAMemberThatWasNotSeenCurrent(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		e.hidesRevision = true
		require.Equal(t, e.mustLogin(t, "alice"), e.mustLogin(t, "alice"))
		e.change("alice", "new", true)
		e.judge = 2
		_, err := e.login(t.Context(), "alice", "right")
		require.ErrorIs(t, err, rpctypes.ErrGRPCAuthFailed)
	})
}

func TestNoTokenIsGivenOnceAuthIsOff(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		e.mustLogin(t, "alice")
		e.authOff = true
		_, err := e.login(t.Context(), "alice", "right")
		require.ErrorIs(t, err, rpctypes.ErrGRPCAuthNotEnabled)
	})
}

func TestAFleetWithFewPasswordsCostsFewBcrypts(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		var fleet sync.WaitGroup
		for i := range 1000 {
			fleet.Go(func() { e.mustLogin(t, fmt.Sprint("user", i%10)) })
		}
		fleet.Wait()
		require.LessOrEqual(t, e.bcrypts, 20)
	})
}

func TestLoginsTakeTurnsAndKeepThemWhenTheirCallersLeave(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		var storm sync.WaitGroup
		for i := range 200 {
			storm.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*bcryptTime/2)
				defer cancel()
				_, _ = e.login(ctx, "victim", fmt.Sprint("guess", i))
			})
		}
		time.Sleep(time.Millisecond)
		began := time.Now()
		e.mustLogin(t, "bystander")
		require.LessOrEqual(t, time.Since(began), 3*bcryptTime)
		began = time.Now()
		e.mustLogin(t, "bystander")
		require.Less(t, time.Since(began), time.Millisecond)

		storm.Wait()
		time.Sleep(loginTimeout)
		synctest.Wait()
		require.LessOrEqual(t, e.busiest, 2*fewestTurns)
		require.Zero(t, e.state.queue.atEtcd+e.state.queue.waiting.size+len(e.state.queue.waiting.named))
	})
}

func TestAGuesserWhoHangsUpFindsNoPassword(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		e.mustLogin(t, "alice")
		for i := range 100 {
			password := fmt.Sprint("guess", i)
			if i > freeMisses+1 && i%10 == 0 {
				password = "right"
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			go func() { _, _ = e.login(ctx, "alice", password) }()
			<-ctx.Done()
			cancel()
		}
		time.Sleep(loginTimeout / 2)
		synctest.Wait()
		require.Zero(t, e.checks)

		bcrypts := e.bcrypts
		e.mustLogin(t, "alice")
		require.Equal(t, bcrypts, e.bcrypts, "the suspicion has passed")
	})
}

func TestAGuessThatWaitsIsNotAnsweredWithAnothersToken(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		var guesser sync.WaitGroup
		defer guesser.Wait()
		for i := range 1000 {
			guesser.Go(func() { _, _ = e.login(t.Context(), "alice", fmt.Sprint("guess", i)) })
		}
		time.Sleep(time.Millisecond)
		var guessed string
		guesser.Go(func() { guessed = e.mustLogin(t, "alice") })

		time.Sleep(2 * maxDebt)
		right, err := proto.Marshal(&pb.AuthenticateRequest{Name: "alice", Password: "right"})
		require.NoError(t, err)
		e.state.tokens.keep(&token{digest: digestOf(right), text: "another's", askedAt: time.Now(), header: &pb.ResponseHeader{}}, time.Hour)
		e.state.queue.excuse(digestOf(right))
		guesser.Wait()
		require.NotEqual(t, "another's", guessed)
		require.Equal(t, 1001, e.bcrypts)
	})
}

func TestACrowdOfNewUsersHoldsUpNoKnownOneAtTheSameAddress(t *testing.T) {
	bubble(t, func(t *testing.T, e *etcd) {
		e.mustLogin(t, "fleet")
		time.Sleep(time.Minute)
		var crowd, fleet sync.WaitGroup
		for i := range 1000 {
			crowd.Go(func() { e.mustLogin(t, fmt.Sprint("user", i)) })
		}
		time.Sleep(time.Millisecond)
		began := time.Now()
		for range 1000 {
			fleet.Go(func() { e.mustLogin(t, "fleet") })
		}
		fleet.Wait()
		require.LessOrEqual(t, time.Since(began), 4*bcryptTime)
		crowd.Wait()
		require.Empty(t, e.state.queue.alike)
	})
}

func TestGuessesElsewhereSlowOnlyACallerThatIsNewToTheUser(t *testing.T) {
	var g guesses
	suspect := func(caller account.Name) bool {
		l := login{user: "user:alice", caller: caller}
		l.suspicion = g.arrive(l, false)
		return g.suspect(l)
	}
	g.succeed(login{user: "user:alice", caller: "ip:1"}, time.Second)
	for i := range 100 {
		g.arrive(login{digest: digestOf([]byte{byte(i)}), user: "user:alice", caller: account.Name(fmt.Sprint("ip:3.", i))}, true)
	}
	require.False(t, suspect("ip:1"))
	require.False(t, suspect("user:alice"))
	require.True(t, suspect("ip:2"))
}

func TestAGuessCostsWhatItsUsersLoginDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g guesses
		l := login{user: "user:alice", caller: "ip:1"}
		g.succeed(l, time.Second)
		for i := range 2 * freeMisses {
			time.Sleep(2 * usualLoginTime)
			l.digest = digestOf([]byte{byte(i)})
			l.suspicion = g.arrive(l, true)
		}
		require.True(t, g.suspect(l))
	})
}

func TestAnOldAndANewPasswordAreNoGuessing(t *testing.T) {
	var g guesses
	for i := range 100 {
		require.Zero(t, g.arrive(login{digest: digestOf([]byte{byte(i % 2)}), user: "user:alice", caller: "ip:1"}, true))
	}
}

func TestMoreLoginsGoToAnEtcdWithMoreCores(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, cores := range []int{2, 16} {
			for _, wrong := range []bool{false, true} {
				q := &queue{waiting: line{size: 1}}
				for range 200 {
					q.atEtcd = fewestTurns + q.extra
					took := bcryptTime * time.Duration(max(cores, q.atEtcd)) / time.Duration(cores)
					time.Sleep(took)
					q.adapt(took, wrong)
					q.adapt(time.Millisecond, true) // An unknown user
				}
				require.GreaterOrEqual(t, q.atEtcd, cores)
				require.LessOrEqual(t, q.atEtcd, cores*3/2)
			}
		}
	})
}
