//go:build interop

package interop

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestRecipeForTenants(t *testing.T) {
	r := openRecipe(t, "tenants.md",
		"ROOT_PASSWORD=root-secret", "ETCD_MIRROR_PASSWORD=mirror-secret", "BLUE_PASSWORD=blue-secret", "GREEN_PASSWORD=green-secret")
	trust := r.provideProxyCertificate()
	rig.EnableAuth(t, r.startEtcd(rig.EtcdOptions{}).Client(), "root-secret")

	proxy := r.machine("10.0.0.11")
	proxy.run(r.next("sh"))
	caddyfile := r.next("caddyfile")
	proxy.save("Caddyfile", caddyfile)
	proxy.start(r.next("sh"))
	proxy.run(r.next("sh"))
	require.Equal(t, "OK\nOK\nsky\ngrass\n1\n", proxy.run(r.next("sh")))
	shown := proxy.run(r.next("sh"))
	require.Contains(t, shown, "/tenants/blue/")
	require.Contains(t, shown, "user:blue")
	require.True(t, strings.HasSuffix(shown, "\nuser:green\n"), "the audit log does not say who deleted the key:\n%s", shown)

	at := func(port, user string) *clientv3.Client {
		return rig.ClientWith(t, clientv3.Config{
			Endpoints: []string{r.addr("10.0.0.11:" + port)}, TLS: trust, Username: user, Password: user + "-secret",
		})
	}
	ctx, blue, green, large := rig.Bounded(t), at("2381", "blue"), at("2382", "green"), strings.Repeat("x", 600<<10)
	_, err := at("2381", "green").Get(ctx, "colour")
	require.ErrorIs(t, err, rpctypes.ErrPermissionDenied)
	_, err = green.Compact(ctx, 1)
	require.ErrorContains(t, err, "PermissionDenied")
	rig.Put(t, green, "first", large)
	_, err = green.Put(ctx, "second", large)
	require.ErrorIs(t, err, rpctypes.ErrNoSpace)

	watch := blue.Watch(ctx, "colour", clientv3.WithCreatedNotify())
	require.True(t, (<-watch).Created)
	proxy.save("Caddyfile", strings.Replace(caddyfile, "green 1MiB", "green 2MiB", 1))
	proxy.run(r.next("sh"))
	rig.Put(t, green, "second", large)
	rig.Put(t, blue, "colour", "sea")
	require.Equal(t, "sea", string((<-watch).Events[0].Kv.Value))
	require.Equal(t, "0\n", proxy.run("caddy etcd status --json | jq '.clusters.default.cancels.stream_closed // 0'"))
}
