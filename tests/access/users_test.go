package access

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	denied       = rpctypes.ErrGRPCPermissionDenied.Error()
	anonymous    = rpctypes.ErrGRPCUserEmpty.Error()
	invalidToken = rpctypes.ErrGRPCInvalidAuthToken.Error()
)

// A permission is for the range from key to end, as on the wire.
type permission struct {
	kind     clientv3.PermissionType
	key, end string
}

const (
	read      = clientv3.PermissionType(clientv3.PermRead)
	readWrite = clientv3.PermissionType(clientv3.PermReadWrite)
)

var readAll = permission{read, "\x00", "\x00"}

func onPrefix(kind clientv3.PermissionType, prefix string) permission {
	return permission{kind, prefix, clientv3.GetPrefixRangeEnd(prefix)}
}

func password(user string) string { return "password-of-" + user }

// credential is the lines of an etcd block that log the mirror in as user.
func credential(user string) string {
	return fmt.Sprintf("username %s\npassword %s\n", user, password(user))
}

func addRole(t *testing.T, admin *clientv3.Client, role string, permissions ...permission) {
	t.Helper()
	ctx := bounded(t)
	ok(t)(admin.RoleAdd(ctx, role))
	for _, p := range permissions {
		ok(t)(admin.RoleGrantPermission(ctx, role, p.key, p.end, p.kind))
	}
}

// addUser adds a user with a role of the same name.
func addUser(t *testing.T, admin *clientv3.Client, user string, permissions ...permission) {
	t.Helper()
	ctx := bounded(t)
	addRole(t, admin, user, permissions...)
	ok(t)(admin.UserAdd(ctx, user, password(user)))
	ok(t)(admin.UserGrantRole(ctx, user, user))
}

// enableAuth adds root, and "mirror" who may read everything and no more.
func enableAuth(t *testing.T, admin *clientv3.Client) {
	t.Helper()
	addUser(t, admin, "root")
	addUser(t, admin, "mirror", readAll)
	ok(t)(admin.AuthEnable(bounded(t)))
}

func clientAs(t *testing.T, addr, user string) *clientv3.Client {
	t.Helper()
	return rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, Username: user, Password: password(user)})
}

func login(t *testing.T, conn *grpc.ClientConn, user string) (token string) {
	t.Helper()
	resp, err := pb.NewAuthClient(conn).Authenticate(bounded(t), &pb.AuthenticateRequest{Name: user, Password: password(user)})
	require.NoError(t, err)
	return resp.Token
}

// tokenKinds gives, for each kind of token, etcd's flags for a lifetime.
var tokenKinds = map[string]func(t *testing.T, seconds int) []string{
	"simple": func(_ *testing.T, seconds int) []string {
		return []string{fmt.Sprintf("--auth-token-ttl=%d", seconds)}
	},
	"jwt": func(t *testing.T, seconds int) []string {
		key := rig.NewAuthority(t).Issue("signer").Key
		return []string{fmt.Sprintf("--auth-token=jwt,priv-key=%s,sign-method=ES256,ttl=%ds", key, seconds)}
	},
}
