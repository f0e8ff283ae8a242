package tokens

import (
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/auth"
	"go.etcd.io/etcd/server/v3/storage/backend"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.uber.org/zap"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// newUsers returns etcd's own store, with auth on and the users root and alice.
func newUsers(t *testing.T) auth.AuthStore {
	t.Helper()
	log, must := zap.NewNop(), rig.Must(t)
	db := backend.NewDefaultBackend(log, filepath.Join(t.TempDir(), "db"))
	provider, err := auth.NewTokenProvider(log, "jwt,sign-method=HS256,priv-key="+writeFile(t, []byte("key")), nil, 0)
	require.NoError(t, err)
	users := auth.NewAuthStore(log, schema.NewAuthBackend(log, db), provider, bcrypt.MinCost)
	t.Cleanup(func() { _, _ = users.Close(), db.Close() })
	for _, name := range []string{"root", "alice"} {
		must(users.UserAdd(&pb.AuthUserAddRequest{Name: name, Password: "old"}))
	}
	must(users.UserGrantRole(&pb.AuthUserGrantRoleRequest{User: "root", Role: "root"}))
	require.NoError(t, users.AuthEnable())
	return users
}

// A racedStore makes a change just after a password has been checked.
type racedStore struct {
	auth.AuthStore
	change func()
}

func (s racedStore) CheckPassword(name, password string) (uint64, error) {
	defer s.change()
	return s.AuthStore.CheckPassword(name, password)
}

func TestALoginThatRacesAChangeOfUsersIsJudgedAfterIt(t *testing.T) {
	must := rig.Must(t)
	for name, c := range map[string]struct {
		change func(auth.AuthStore)
		want   error
	}{
		"a new password": {func(users auth.AuthStore) {
			must(users.UserChangePassword(&pb.AuthUserChangePasswordRequest{Name: "alice", Password: "new"}))
		}, auth.ErrAuthFailed},
		"a deleted user": {func(users auth.AuthStore) {
			must(users.UserDelete(&pb.AuthUserDeleteRequest{Name: "alice"}))
		}, auth.ErrAuthFailed},
		"another user of that name": {func(users auth.AuthStore) {
			must(users.UserDelete(&pb.AuthUserDeleteRequest{Name: "alice"}))
			must(users.UserAdd(&pb.AuthUserAddRequest{Name: "alice", Password: "new"}))
		}, auth.ErrAuthFailed},
		"auth turned off": {auth.AuthStore.AuthDisable, auth.ErrAuthNotEnabled},
		"a new role": {func(users auth.AuthStore) {
			must(users.RoleAdd(&pb.AuthRoleAddRequest{Name: "unrelated"}))
		}, nil},
	} {
		users := newUsers(t)
		token, err := sign(t.Context(), racedStore{users, sync.OnceFunc(func() { c.change(users) })}, "alice", "old")
		require.ErrorIs(t, err, c.want, name)
		if c.want != nil {
			require.Empty(t, token, name)
			continue
		}
		holder, err := users.AuthInfoFromCtx(metadata.NewIncomingContext(t.Context(), metadata.Pairs("token", token)))
		require.NoError(t, err, name)
		require.Equal(t, &auth.AuthInfo{Username: "alice", Revision: users.Revision()}, holder, name)
	}
}
