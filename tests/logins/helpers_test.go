package logins

import (
	"context"
	"net"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	rootPassword  = "password-of-root"
	alicePassword = "password-of-alice"

	asRoot = "username root\npassword " + rootPassword
)

// forEachKindOfToken runs a test with etcd's flag for simple tokens, and with that for JWTs. No
// two logins at etcd get the same token, as ES256 signs with a random number.
func forEachKindOfToken(t *testing.T, test func(t *testing.T, tokenFlag string)) {
	t.Run("simple", func(t *testing.T) {
		t.Parallel()
		test(t, "--auth-token=simple")
	})
	t.Run("jwt", func(t *testing.T) {
		t.Parallel()
		test(t, jwtFlag(t))
	})
}

func jwtFlag(t *testing.T) string {
	return "--auth-token=jwt,sign-method=ES256,ttl=1h,priv-key=" + rig.NewAuthority(t).Issue("signer").Key
}

// startEtcd starts a member with auth on, where alice may use the keys under "alice/".
func startEtcd(t *testing.T, flags ...string) *rig.Etcd {
	t.Helper()
	etcd := rig.StartQuickEtcd(t, flags...)
	rig.EnableAuth(t, etcd.Client(), rootPassword, rig.NewUser("alice", alicePassword, rig.ReadWrite("alice/")))
	return etcd
}

// startProxy starts a proxy that is root, and keeps tokens for longer than any test takes.
func startProxy(t *testing.T, upstream string) *rig.Proxy {
	t.Helper()
	return rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{upstream}, Cluster: asRoot + "\nlogin_reuse 10m"})
}

// judged counts the logins that have reached a member.
func judged(etcd *rig.Etcd) int {
	return int(etcd.Metric(`grpc_server_started_total{grpc_method="Authenticate"}`))
}

// connFrom returns a connection from the address 127.0.0.host.
func connFrom(t *testing.T, host byte, addr string) *grpc.ClientConn {
	t.Helper()
	return rig.Conn(t, addr, rig.From(net.IPv4(127, 0, 0, host)))
}

func logIn(ctx context.Context, conn *grpc.ClientConn, user, password string) (token string, err error) {
	resp, err := pb.NewAuthClient(conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: user, Password: password})
	return resp.GetToken(), err
}

// sendLogin returns once a login is on its way, ahead of all later calls on conn.
func sendLogin(ctx context.Context, t *testing.T, conn *grpc.ClientConn, user, password string) {
	t.Helper()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{}, pb.Auth_Authenticate_FullMethodName)
	rig.Must(t)(stream, err)
	rig.Must(t)(stream, stream.SendMsg(&pb.AuthenticateRequest{Name: user, Password: password}))
}

func read(ctx context.Context, conn *grpc.ClientConn, token, key string) error {
	_, err := pb.NewKVClient(conn).Range(metadata.AppendToOutgoingContext(ctx, "token", token), &pb.RangeRequest{Key: []byte(key)})
	return err
}
