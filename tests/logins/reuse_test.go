package logins

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func logInByJSON(t *testing.T, addr, user, password string) (status int, token string) {
	t.Helper()
	status, body := rig.Fetch(t, http.MethodPost, "http://"+addr+"/v3/auth/authenticate", fmt.Sprintf(`{"name":%q,"password":%q}`, user, password))
	var reply struct{ Token string }
	require.NoError(t, json.Unmarshal([]byte(body), &reply), body)
	return status, reply.Token
}

func TestRepeatedLoginsDoNotReachEtcd(t *testing.T) {
	t.Parallel()
	forEachKindOfToken(t, func(t *testing.T, tokenFlag string) {
		ctx, etcd := rig.Bounded(t), startEtcd(t, tokenFlag)
		proxy := startProxy(t, etcd.Addr)
		upper := startProxy(t, proxy.Addr)
		conn := rig.Conn(t, proxy.Addr)
		before := judged(etcd)
		first := rig.Login(t, conn, "alice", alicePassword)
		require.Equal(t, before+1, judged(etcd), "the first login")
		requireReused := func(how, token string) {
			t.Helper()
			require.Equal(t, before+1, judged(etcd), how)
			require.Equal(t, first, token, how)
			require.NoError(t, read(ctx, conn, token, "alice/key"), how)
		}

		requireReused("over gRPC", rig.Login(t, conn, "alice", alicePassword))
		requireReused("from another address", rig.Login(t, connFrom(t, 2, proxy.Addr), "alice", alicePassword))
		_, token := logInByJSON(t, proxy.Addr, "alice", alicePassword)
		requireReused("over JSON", token)
		for range 2 {
			requireReused("in two tiers", rig.Login(t, rig.Conn(t, upper.Addr), "alice", alicePassword))
		}

		client := rig.ClientAs(t, proxy.Addr, "alice", alicePassword)
		created := <-client.Watch(ctx, "alice/key", clientv3.WithCreatedNotify())
		require.NoError(t, created.Err())
		lease, err := client.Grant(ctx, 60)
		require.NoError(t, err)
		rig.Must(t)(client.KeepAliveOnce(ctx, lease.ID))
		require.Equal(t, before+1, judged(etcd), "clientv3 and its streams")

		proxy.Change(func(o *rig.ProxyOptions) { o.Handler = "reads mirror" })
		conn = rig.Conn(t, proxy.Addr)
		requireReused("after a reload", rig.Login(t, conn, "alice", alicePassword))
	})
}

func TestEqualFirstLoginsShareABcrypt(t *testing.T) {
	t.Parallel()
	forEachKindOfToken(t, func(t *testing.T, tokenFlag string) {
		ctx, etcd := rig.Bounded(t), startEtcd(t, tokenFlag)
		conn := rig.Conn(t, startProxy(t, etcd.Addr).Addr)
		before := judged(etcd)
		var fleet errgroup.Group
		for range 500 {
			fleet.Go(func() error {
				_, err := logIn(ctx, conn, "alice", alicePassword)
				return err
			})
		}
		require.NoError(t, fleet.Wait())
		require.LessOrEqual(t, judged(etcd)-before, 2)
	})
}

func TestWithReuseOffEtcdJudgesEachLogin(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	proxy := startProxy(t, etcd.Addr)
	rig.Login(t, rig.Conn(t, proxy.Addr), "alice", alicePassword)
	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster = asRoot + "\nlogin_reuse off" })
	proxy.WaitReady()

	conn, before, tokens := rig.Conn(t, proxy.Addr), judged(etcd), map[string]bool{}
	for range 3 {
		_, token := logInByJSON(t, proxy.Addr, "alice", alicePassword)
		tokens[token] = true
		tokens[rig.Login(t, conn, "alice", alicePassword)] = true
	}
	require.Len(t, tokens, 6)
	require.Equal(t, before+6, judged(etcd))
}

func TestATokenIsGivenForALimitedTime(t *testing.T) {
	t.Parallel()
	etcd := startEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: asRoot + "\nlogin_reuse 1s"})
	conn := rig.Conn(t, proxy.Addr)
	first := rig.Login(t, conn, "alice", alicePassword)
	rig.Eventually(t, "a new token, though the old one is in use", func() bool { return rig.Login(t, conn, "alice", alicePassword) != first })
}

func TestNoPasswordReachesALog(t *testing.T) {
	t.Parallel()
	const wrongPassword = "password-of-nobody"
	etcd := startEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: asRoot, Global: "debug", Site: "log", Handler: "audit all"})
	conn := rig.Conn(t, proxy.Addr)
	for range 2 {
		rig.Login(t, conn, "alice", alicePassword)
		status, _ := logInByJSON(t, proxy.Addr, "alice", alicePassword)
		require.Equal(t, http.StatusOK, status)

		_, err := logIn(rig.Bounded(t), conn, "alice", wrongPassword)
		require.ErrorIs(t, err, rpctypes.ErrGRPCAuthFailed)
		status, _ = logInByJSON(t, proxy.Addr, "alice", wrongPassword)
		require.Equal(t, http.StatusBadRequest, status)
	}
	_, metrics := proxy.Get("/metrics")
	require.NoError(t, proxy.Stop())
	require.Contains(t, proxy.Log(), "alice")
	for _, password := range []string{alicePassword, wrongPassword} {
		require.NotContains(t, proxy.Log()+metrics, password)
	}
}
