package standby

import (
	"context"
	"encoding/base64"
	"regexp"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"golang.org/x/crypto/bcrypt"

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

	// A login is slow if the process is frozen while etcd applies it. That is likely with a hash that
	// is quick to check and long to load: bcrypt ignores what follows it.
	hash, err := bcrypt.GenerateFromPassword([]byte("secret-password"), bcrypt.MinCost)
	require.NoError(t, err)
	padded := base64.StdEncoding.EncodeToString(append(hash, make([]byte, 1<<20)...))
	rig.Must(t)(root.UserAdd(rig.Bounded(t), "slow", "replaced"))
	change := &pb.AuthUserChangePasswordRequest{Name: "slow", HashedPassword: padded}
	rig.Must(t)(pb.NewAuthClient(rootClient(t, addr).ActiveConnection()).UserChangePassword(rig.Bounded(t), change))
	ctx, stop := context.WithCancel(t.Context())
	var logins sync.WaitGroup
	defer logins.Wait()
	defer stop()
	for range 4 {
		logins.Go(func() {
			for ctx.Err() == nil {
				_, _ = auth.Authenticate(ctx, &pb.AuthenticateRequest{Name: "slow", Password: "secret-password"})
			}
		})
	}
	slowLogin := regexp.MustCompile(`apply request took too long.*"request":"authenticate"`)
	eventually(t, "a slow login to be logged", func() bool {
		proxy.Freeze()
		time.Sleep(embed.DefaultWarningApplyDuration)
		proxy.Thaw()
		return slowLogin.MatchString(proxy.Log())
	})
	require.Contains(t, proxy.Log(), `"request":"put"`)
	for _, secret := range []string{"simple_token", "secret-", rootPassword} {
		require.NotContains(t, proxy.Log(), secret)
	}
}
