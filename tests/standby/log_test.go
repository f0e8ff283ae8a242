package standby

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAHostedMemberLogsNoSecretOfARequest(t *testing.T) {
	t.Parallel()
	addr := rig.Addr(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: embeddedWith("client_url "+addr).Cluster + asRoot, Global: "debug"})
	rig.EnableAuth(t, cheapLogins{rig.Client(t, proxy.Addr)}, rootPassword)
	root, auth := rootClient(t, proxy.Addr), pb.NewAuthClient(rig.Conn(t, addr))
	_, err := root.Put(rig.Bounded(t), "secret-key", "secret-value", clientv3.WithLease(1))
	require.ErrorContains(t, err, "lease not found")

	// etcd quotes a login that fails as it does a slow one. This one's user is deleted while its password is checked.
	_, err = root.UserAdd(rig.Bounded(t), "slow", "secret-password")
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	var logins sync.WaitGroup
	defer logins.Wait()
	defer stop()
	logins.Go(func() {
		for ctx.Err() == nil {
			_, _ = auth.Authenticate(ctx, &pb.AuthenticateRequest{Name: "slow", Password: "secret-password"})
		}
	})
	eventually(t, "a login to be logged", func() bool {
		_, _ = root.UserDelete(ctx, "slow")
		_, _ = root.UserAdd(ctx, "slow", "secret-password")
		return strings.Contains(proxy.Log(), `"request":"authenticate"`)
	})
	require.Contains(t, proxy.Log(), `"request":"put"`)
	for _, secret := range []string{"simple_token", "secret-", rootPassword} {
		require.NotContains(t, proxy.Log(), secret)
	}
}
