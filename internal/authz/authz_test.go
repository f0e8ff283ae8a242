package authz

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/upstream/upstreamtest"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// anyAge lets a check go by any answer that is still in use.
var anyAge time.Time

// A fixture is an etcd with auth on, in which ann may read the key "hers".
type fixture struct {
	*Authorizer
	etcd      *rig.Etcd
	relay     *rig.Relay
	admin     *clientv3.Client
	logins    account.Logins
	root, ann upstream.Credential
}

func start(t *testing.T) *fixture {
	f := &fixture{etcd: rig.StartEtcd(t, "--bcrypt-cost=4")}
	client, ctx := f.etcd.Client(), t.Context()
	hers := rig.Permission{Kind: clientv3.PermissionType(clientv3.PermRead), Key: "hers"}
	rig.EnableAuth(t, client, "secret", rig.NewUser("ann", "secret", hers))
	for user, token := range map[string]*upstream.Credential{"root": &f.root, "ann": &f.ann} {
		login, err := client.Authenticate(ctx, user, "secret")
		require.NoError(t, err)
		*token = upstream.ByToken(login.Token)
	}
	f.admin = rig.ClientWith(t, clientv3.Config{Endpoints: []string{f.etcd.Addr}, Username: "root", Password: "secret"})
	f.relay = rig.NewRelay(t, f.etcd.Addr)
	f.Authorizer = New(upstreamtest.Connect(t, f.relay.Addr), &f.logins)
	return f
}

// questions counts the Ranges that etcd has refused, as it does every question.
func (f *fixture) questions() float64 {
	return f.etcd.Metric(`grpc_server_handled_total{grpc_method="Range",grpc_code="OutOfRange"}`) +
		f.etcd.Metric(`grpc_server_handled_total{grpc_method="Range",grpc_code="PermissionDenied"}`)
}

func TestConcurrentCallersGetTheirOwnVerdicts(t *testing.T) {
	t.Parallel()
	f := start(t)
	var asking sync.WaitGroup
	for range 20 {
		for _, c := range []struct {
			who  upstream.Credential
			key  string
			want error
		}{
			{f.root, "his", nil}, {f.ann, "hers", nil}, {f.ann, "his", rpctypes.ErrGRPCPermissionDenied},
			{upstream.Credential{}, "hers", rpctypes.ErrGRPCUserEmpty}, {upstream.ByToken("stale.1"), "hers", rpctypes.ErrGRPCInvalidAuthToken},
		} {
			asking.Go(func() {
				err := f.Check(t.Context(), c.who, []byte(c.key), nil, anyAge)
				if err != nil {
					err = Refusal(err)
				}
				assert.Equal(t, c.want, err, c.key)
				assert.False(t, c.want != nil && f.KnownSince(c.who, []byte(c.key), nil, time.Time{}))
				f.Forget()
			})
		}
	}
	asking.Wait()
}

func TestQuestionsFollowGrantsAndNotKeys(t *testing.T) {
	t.Parallel()
	f := start(t)
	prefixes := []string{"/a/", "/b/long/prefix/", "/c\xff"}
	for _, prefix := range prefixes {
		_, err := f.admin.RoleGrantPermission(t.Context(), "ann", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermRead))
		require.NoError(t, err)
	}
	for _, who := range []upstream.Credential{f.root, f.ann} {
		for _, prefix := range prefixes {
			began, before := time.Now(), f.questions()
			var asking sync.WaitGroup
			for i := range 500 {
				asking.Go(func() { assert.NoError(t, f.Check(t.Context(), who, fmt.Append(nil, prefix, i), nil, anyAge)) })
			}
			asking.Wait()
			const search = 12
			require.LessOrEqual(t, f.questions()-before, float64(search+time.Since(began)/lifetime), prefix)
		}
	}
	require.Error(t, f.Check(t.Context(), f.ann, []byte("/a"), nil, anyAge))
	require.Error(t, f.Check(t.Context(), f.ann, []byte("/a/"), []byte("/a1"), anyAge))
}

func TestACallerWithOneWatchCostsOneQuestion(t *testing.T) {
	t.Parallel()
	f := start(t)
	before := f.questions()
	require.NoError(t, f.Check(t.Context(), f.ann, []byte("hers"), nil, anyAge))
	require.Equal(t, before+1, f.questions())
}

func TestACallerWithFourWatchesUnderItsPrefixCostsThreeQuestions(t *testing.T) {
	t.Parallel()
	f := start(t)
	rig.Permit(t, f.admin, "ann", rig.Read("/ann/"))
	began, before := time.Now(), f.questions()
	for _, key := range []string{"/ann/config", "/ann/jobs/1", "/ann/leader", "/ann/peers"} {
		require.NoError(t, f.Check(t.Context(), f.ann, []byte(key), nil, anyAge))
	}
	require.LessOrEqual(t, f.questions()-before, float64(3+time.Since(began)/lifetime))
}

func TestSingleKeysThatRolesNameAreAskedAboutTogether(t *testing.T) {
	t.Parallel()
	const keys = 200
	f := start(t)
	f.logins.Add(f.ann.Token(), "user:ann")
	key := func(i int) []byte { return fmt.Append(nil, "/key/", i) }
	for i := range keys {
		rig.Permit(t, f.admin, "ann", rig.Permission{Kind: clientv3.PermissionType(clientv3.PermRead), Key: string(key(i))})
	}
	calls := func() (sum int) {
		for _, method := range []string{pb.KV_Range_FullMethodName, pb.KV_Txn_FullMethodName, pb.Auth_UserGet_FullMethodName, pb.Auth_RoleGet_FullMethodName} {
			sum += f.relay.Calls(method)
		}
		return sum
	}
	began, before := time.Now(), calls()
	for i := range keys {
		require.NoError(t, f.Check(t.Context(), f.ann, key(i), nil, anyAge))
	}
	require.LessOrEqual(t, calls()-before, 20*int(1+time.Since(began)/lifetime))

	// The roles as they were read are no permission, and one refusal does not spread to its batch.
	rig.Must(t)(f.admin.RoleRevokePermission(t.Context(), "ann", string(key(100)), ""))
	since := time.Now()
	for i := range keys + 1 {
		err := f.Check(t.Context(), f.ann, key(i), nil, since)
		require.Equal(t, i == 100 || i == keys, upstream.Denied(err), "%d: %v", i, err)
	}
}

func FuzzSharedPrefix(f *testing.F) {
	for _, seed := range [][3]string{{"a", "b", "az"}, {"ab", "ac", "ac"}, {"a\xff", "b", "b"}, {"a", "a\x00", "a"}, {"a\xff", "a\xff\x01", "a"}, {"a", "\x00", "z"}, {"ab", "b\x00", "b"}} {
		f.Add([]byte(seed[0]), []byte(seed[1]), []byte(seed[2]))
	}
	f.Fuzz(func(t *testing.T, key, end, other []byte) {
		if len(key) == 0 || keyspace.Inverted(key, end) {
			return
		}
		shared := sharedPrefix(key, end)
		require.True(t, bytes.HasPrefix(key, shared))
		if bytes.Compare(key, other) <= 0 && (string(end) == keyspace.Lowest || bytes.Compare(other, end) < 0) {
			require.True(t, bytes.HasPrefix(other, shared), "%q is in the range, and does not start with %q", other, shared)
		}
	})
}

func TestAGrantAppliesAtOnceAndARevocationWhenTheAnswerIsOld(t *testing.T) {
	t.Parallel()
	f := start(t)
	check := func() error { return f.Check(t.Context(), f.ann, []byte("new"), nil, anyAge) }
	require.Error(t, check())
	_, err := f.admin.RoleGrantPermission(t.Context(), "ann", "new", "", clientv3.PermissionType(clientv3.PermRead))
	require.NoError(t, err)
	require.NoError(t, check())

	_, err = f.admin.RoleRevokePermission(t.Context(), "ann", "new", "")
	require.NoError(t, err)
	time.Sleep(lifetime)
	require.Error(t, check())
}

func TestACallerWhoLeavesDoesNotTakeTheAnswerFromOthers(t *testing.T) {
	t.Parallel()
	f := start(t)
	f.etcd.Freeze()
	impatient, leave := context.WithCancel(t.Context())
	calls := f.relay.Calls(pb.KV_Range_FullMethodName)
	var asking sync.WaitGroup
	asking.Go(func() { assert.ErrorIs(t, f.Check(impatient, f.root, []byte("k"), nil, anyAge), context.Canceled) })
	rig.Eventually(t, "the question to be sent", func() bool { return f.relay.Calls(pb.KV_Range_FullMethodName) > calls })
	asking.Go(func() { assert.NoError(t, f.Check(t.Context(), f.root, []byte("k"), nil, anyAge)) })
	leave()
	rig.Eventually(t, "the proxy to find etcd silent", func() bool { return f.up.Fault() != nil })
	f.etcd.Thaw()
	asking.Wait()
}
