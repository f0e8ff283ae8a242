package access

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestACallThatLosesItsMemberIsNotToldTheAddress(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	link := rig.NewLink(t, etcd.Addr)
	locks := v3lockpb.NewLockClient(rig.Conn(t, startProxy(t, link.Addr, "member_sync off", "").Addr))
	lock := &v3lockpb.LockRequest{Name: []byte("lock")}
	rig.Must(t)(locks.Lock(rig.Bounded(t), lock))
	failed, direct := make(chan error, 1), etcd.Client()
	go func() {
		_, err := locks.Lock(t.Context(), lock)
		failed <- err
	}()
	rig.Eventually(t, "the call to wait", func() bool { return len(keys(t, direct)) == 2 })

	link.Cut()
	err := <-failed
	require.Equal(t, codes.Unavailable, status.Code(err))
	require.NotContains(t, err.Error(), link.Addr)
}

func TestNoCallerIsToldTheProxysUser(t *testing.T) {
	t.Parallel()
	const user = "the-proxys-user"
	etcd := rig.StartQuickEtcd(t)
	lease := grant(t, etcd.Client())
	rig.EnableAuth(t, etcd.Client(), password("root"))
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr}, Cluster: credential(user) + "leases strict", Handler: "reads mirror", NoWait: true,
	})
	rig.Eventually(t, "the operator to be told", func() bool { return strings.Contains(proxy.Reason(), user) })

	for call, verdict := range verdictsOnEachKindOfCall(rig.Bounded(t), rig.Conn(t, proxy.Addr), "a", lease) {
		require.NotContains(t, verdict, user, call)
	}
	_, reply := fetch(t, http.MethodPost, proxy.Addr, "/v3/watch", `{"create_request":{"key":"YQ=="}}`)
	require.Contains(t, reply, "caddy etcd status")
	require.NotContains(t, reply, user)
}

func TestALearnedFounderTakesOverFromAKilledLeaderAfterAChangeOfRoles(t *testing.T) {
	t.Parallel()
	for kind, flags := range tokenKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			etcd := rig.Cluster(t, 3, rig.EtcdOptions{Flags: append(flags(t, 600), "--bcrypt-cost=4")})
			given := etcd.Leader()
			rig.Put(t, given.Client(), "a", "")
			rig.EnableAuth(t, given.Client(), password("root"), mirrorUser)
			proxy := startProxy(t, given.Addr, credential("mirror"), "")
			addRole(t, clientAs(t, given.Addr, "root"), "new")
			// A JWT is stale now, which the proxy's next probe shows it.
			const reads = `grpc_server_handled_total{grpc_method="Range",grpc_code="OK"}`
			before := given.Metric(reads)
			rig.Eventually(t, "two rounds of probes", func() bool { return given.Metric(reads) >= before+6 })

			given.Kill()
			rig.Eventually(t, "another member to be used", func() bool { return strings.Count(proxy.Log(), "using a member") > 1 })
			proxy.WaitReady()
			conn := rig.Conn(t, proxy.Addr)
			rig.Must(t)(pb.NewKVClient(conn).Put(as(rig.Bounded(t), login(t, conn, "root")), &pb.PutRequest{Key: []byte("a")}))
		})
	}
}
