package member

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func newJWT(t *testing.T) tokens.Options {
	t.Helper()
	_, key, _ := rig.SelfSigned(t, "jwt")
	return tokens.Options("jwt,sign-method=ES256,priv-key=" + key)
}

func startWithTokens(t *testing.T, options tokens.Options) (m *Member, clientAddr string) {
	t.Helper()
	clientAddr = rig.Addr(t)
	return startAlone(t, Config{Name: "only", ClientURL: "http://" + clientAddr, PeerURL: "http://" + rig.Addr(t), AuthToken: options}), clientAddr
}

func logInAt(ctx context.Context, t *testing.T, addr, name, password string) (*pb.AuthenticateResponse, error) {
	t.Helper()
	return pb.NewAuthClient(rig.Conn(t, addr)).Authenticate(ctx, &pb.AuthenticateRequest{Name: name, Password: password})
}

func TestALoginWithJWTsWritesNoRaftEntry(t *testing.T) {
	m, addr := startWithTokens(t, newJWT(t))
	rig.EnableAuth(t, rig.Client(t, addr), "secret")
	before := m.etcd.Server.CommittedIndex()

	login, err := logInAt(t.Context(), t, addr, "root", "secret")
	require.NoError(t, err)
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+addr+"/v3/auth/authenticate", strings.NewReader(`{"name":"root","password":"secret"}`))
	require.NoError(t, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	require.Equal(t, http.StatusOK, resp.StatusCode)
	require.Equal(t, before, m.etcd.Server.CommittedIndex())

	read, err := pb.NewKVClient(rig.Conn(t, addr)).Range(metadata.AppendToOutgoingContext(t.Context(), "token", login.Token), &pb.RangeRequest{Key: []byte("k")})
	require.NoError(t, err)
	require.EqualExportedValues(t, read.Header, login.Header)
}

// With simple tokens, a login is etcd's own.
func TestALoginWithJWTsIsRefusedAsEtcdRefusesIt(t *testing.T) {
	refusals := func(options tokens.Options) (all []string) {
		_, addr := startWithTokens(t, options)
		try := func(name, password string) {
			_, err := logInAt(t.Context(), t, addr, name, password)
			require.Error(t, err)
			all = append(all, err.Error())
		}
		try("root", "secret")
		client := rig.Client(t, addr)
		rig.Must(t)(client.UserAddWithOptions(t.Context(), "certified", "", &clientv3.UserAddOptions{NoPassword: true}))
		rig.EnableAuth(t, client, "secret")
		try("root", "wrong")
		try("root", "")
		try("nobody", "secret")
		try("", "")
		try("certified", "")
		return all
	}
	require.Equal(t, refusals(tokens.Simple), refusals(newJWT(t)))
}

func TestAJWTEndsWithThePasswordThatBoughtIt(t *testing.T) {
	_, addr := startWithTokens(t, newJWT(t))
	rig.EnableAuth(t, rig.Client(t, addr), "secret")
	login, err := logInAt(t.Context(), t, addr, "root", "secret")
	require.NoError(t, err)
	conn, ctx := rig.Conn(t, addr), metadata.AppendToOutgoingContext(t.Context(), "token", login.Token)
	rig.Must(t)(pb.NewAuthClient(conn).UserChangePassword(ctx, &pb.AuthUserChangePasswordRequest{Name: "root", Password: "new"}))

	_, err = pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("k")})
	require.ErrorIs(t, err, rpctypes.ErrGRPCAuthOldRevision)
	_, err = logInAt(t.Context(), t, addr, "root", "secret")
	require.ErrorIs(t, err, rpctypes.ErrGRPCAuthFailed)
}

func TestAMemberWithoutAQuorumSignsNoJWT(t *testing.T) {
	rig.Slow(t)
	_, addr := startWithTokens(t, newJWT(t))
	rig.EnableAuth(t, rig.Client(t, addr), "secret")
	root := rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, Username: "root", Password: "secret"})
	// A second voter that never starts takes the quorum away.
	rig.Must(t)(root.MemberAdd(t.Context(), []string{"http://" + rig.Addr(t)}))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err := logInAt(ctx, t, addr, "root", "secret")
	require.Equal(t, codes.Unavailable, status.Code(err), err)
}
