package access

import (
	"fmt"
	"testing"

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

func password(user string) string { return "password-of-" + user }

// credential is the lines of an etcd block that log the mirror in as user.
func credential(user string) string {
	return fmt.Sprintf("username %s\npassword %s\n", user, password(user))
}

func addRole(t *testing.T, admin *clientv3.Client, role string, permissions ...rig.Permission) {
	t.Helper()
	rig.Must(t)(admin.RoleAdd(rig.Bounded(t), role))
	rig.Permit(t, admin, role, permissions...)
}

// addUser adds a user whose password follows from its name.
func addUser(t *testing.T, admin *clientv3.Client, user string, permissions ...rig.Permission) {
	t.Helper()
	rig.AddUser(t, admin, rig.NewUser(user, password(user), permissions...))
}

// mirrorUser may read everything, and no more.
var mirrorUser = rig.NewUser("mirror", password("mirror"), rig.Read(""))

func clientAs(t *testing.T, addr, user string) *clientv3.Client {
	t.Helper()
	return rig.ClientAs(t, addr, user, password(user))
}

func login(t *testing.T, conn *grpc.ClientConn, user string) (token string) {
	t.Helper()
	return rig.Login(t, conn, user, password(user))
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
