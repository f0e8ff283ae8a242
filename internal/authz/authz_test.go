package authz

import (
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

	"github.com/caddyetcd/caddy-etcd/internal/upstream/upstreamtest"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A fixture is an etcd with auth on, in which ann may read the key "hers".
type fixture struct {
	*Authorizer
	etcd      *rig.Etcd
	relay     *rig.Relay
	admin     *clientv3.Client
	root, ann string
}

func start(t *testing.T) *fixture {
	f := &fixture{etcd: rig.StartEtcd(t, "--bcrypt-cost=4")}
	ok := func(_ any, err error) { require.NoError(t, err) }
	client, ctx := f.etcd.Client(), t.Context()
	for _, user := range []string{"root", "ann"} {
		ok(client.RoleAdd(ctx, user))
		ok(client.UserAdd(ctx, user, "secret"))
		ok(client.UserGrantRole(ctx, user, user))
	}
	ok(client.RoleGrantPermission(ctx, "ann", "hers", "", clientv3.PermissionType(clientv3.PermRead)))
	ok(client.AuthEnable(ctx))
	for user, token := range map[string]*string{"root": &f.root, "ann": &f.ann} {
		login, err := client.Authenticate(ctx, user, "secret")
		require.NoError(t, err)
		*token = login.Token
	}
	f.admin = rig.ClientWith(t, clientv3.Config{Endpoints: []string{f.etcd.Addr}, Username: "root", Password: "secret"})
	f.relay = rig.NewRelay(t, f.etcd.Addr)
	f.Authorizer = New(upstreamtest.Connect(t, f.relay.Addr))
	return f
}

// yeses counts the questions that etcd has answered with "future revision".
func (f *fixture) yeses() float64 {
	return f.etcd.Metric(`grpc_server_handled_total{grpc_method="Range",grpc_code="OutOfRange"}`)
}

func TestConcurrentCallersGetTheirOwnVerdicts(t *testing.T) {
	t.Parallel()
	f := start(t)
	var asking sync.WaitGroup
	for range 20 {
		for _, c := range []struct {
			token, key string
			want       error
		}{
			{f.root, "his", nil}, {f.ann, "hers", nil}, {f.ann, "his", rpctypes.ErrGRPCPermissionDenied},
			{"", "hers", rpctypes.ErrGRPCUserEmpty}, {"stale.1", "hers", rpctypes.ErrGRPCInvalidAuthToken},
		} {
			asking.Go(func() {
				err := f.Check(t.Context(), c.token, []byte(c.key), nil)
				if err != nil {
					err = Refusal(err)
				}
				assert.Equal(t, c.want, err, c.key)
				assert.False(t, c.token != f.root && f.Unrestricted(c.token))
				f.Forget()
			})
		}
	}
	asking.Wait()
}

func TestOneQuestionCoversACallerWhoMayReadEverything(t *testing.T) {
	t.Parallel()
	f := start(t)
	began := time.Now()
	var asking sync.WaitGroup
	for i := range 500 {
		asking.Go(func() { assert.NoError(t, f.Check(t.Context(), f.root, fmt.Append(nil, i), nil)) })
	}
	asking.Wait()
	require.LessOrEqual(t, f.yeses(), float64(1+time.Since(began)/lifetime))
}

func TestAGrantAppliesAtOnceAndARevocationWhenTheAnswerIsOld(t *testing.T) {
	t.Parallel()
	f := start(t)
	check := func() error { return f.Check(t.Context(), f.ann, []byte("new"), nil) }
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
	asking.Go(func() { assert.ErrorIs(t, f.Check(impatient, f.root, []byte("k"), nil), context.Canceled) })
	rig.Eventually(t, "the question to be sent", func() bool { return f.relay.Calls(pb.KV_Range_FullMethodName) > calls })
	asking.Go(func() { assert.NoError(t, f.Check(t.Context(), f.root, []byte("k"), nil)) })
	leave()
	rig.Eventually(t, "the proxy to find etcd silent", func() bool { return f.up.Fault() != nil })
	f.etcd.Thaw()
	asking.Wait()
}
