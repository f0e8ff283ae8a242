package leases

import (
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestReleasedOwnerKeysAreTakenOverAndSwept(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	p := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: strict, Binary: rig.Binary(t, "released"), GoServer: true})
	c, direct := rig.Client(t, p.Addr), etcd.Client()
	held, orphaned := grant(t, c, longTTL, "held"), grant(t, c, longTTL)
	require.True(t, exists(t, direct, ownerKey(held.id)))
	require.True(t, exists(t, direct, ownerKey(orphaned.id)))
	p.Kill()
	rig.Must(t)(direct.Revoke(rig.Bounded(t), clientv3.LeaseID(orphaned.id)))

	p.Upgrade()
	p.WaitReady()
	watchEnd(t, direct, ownerKey(orphaned.id)).wait(t)
	renew(t, openStream(rig.Bounded(t), t, p.Addr), held)
	require.Equal(t, status{Leases: 1, Strict: 1, Takeovers: 1, Streams: 1}, statusOf(t, p))
	require.True(t, exists(t, direct, "held"))
	require.True(t, exists(t, direct, ownerKey(held.id)))
}
