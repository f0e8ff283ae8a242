package names

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const alices = "abcdef.12"

// A scene has an etcd that knows one token, which is alice's.
type scene struct {
	calltest.Bench
	stage   *Stage
	lookups int
	away    bool
}

func newScene() *scene {
	s := new(scene)
	etcd := new(calltest.Bench).Conn(calltest.Etcd(func(ctx context.Context, req proto.Message) (proto.Message, error) {
		s.lookups++
		md, _ := metadata.FromOutgoingContext(ctx)
		switch {
		case s.away:
			return nil, rpctypes.ErrGRPCTimeout
		case md["token"][0] != alices:
			return nil, rpctypes.ErrGRPCInvalidAuthToken
		case req.(*pb.AuthUserGetRequest).Name != "alice":
			return nil, rpctypes.ErrGRPCPermissionDenied
		}
		return nil, nil
	}))
	s.stage = &Stage{
		Clients: &s.Clients, Named: func(*http.Request, account.Name) {}, Attach: true, AsCaller: pb.NewAuthClient(etcd),
		Auth: func(context.Context, time.Duration) upstream.AuthMode { return upstream.AuthOn },
	}
	return s
}

// get returns whose call a Range with a token has become, and the token with which it would reach etcd.
func (s *scene) get(t *testing.T, token string) (name account.Name, sent string, _ error) {
	last := func(_ context.Context, c *call.Call) (*call.Reply, error) {
		md, _ := metadata.FromOutgoingContext(upstream.OnBehalf(t.Context(), c.Stream.Metadata()))
		name, sent = c.Account.Name(), md["token"][0]
		return call.Paged(c.Method, call.Page(new(pb.RangeResponse))), nil
	}
	_, err := pb.NewKVClient(s.Conn(last, s.stage)).Range(metadata.AppendToOutgoingContext(t.Context(), "token", token), new(pb.RangeRequest))
	return name, sent, err
}

func TestOnlyAClaimThatEtcdConfirmsNamesACall(t *testing.T) {
	for token, confirmed := range map[string]bool{
		authtoken.WithName(alices, "alice"): true, authtoken.WithName(alices, "bob"): false, authtoken.WithName("other.1", "alice"): false,
		alices: false, alices + "~1~not.base64": false,
	} {
		name, sent, err := newScene().get(t, token)
		require.NoError(t, err)
		if confirmed {
			require.Equal(t, []string{"user:alice", alices}, []string{string(name), sent})
		} else {
			require.Equal(t, []string{string(calltest.Caller), upstream.InvalidToken}, []string{string(name), sent}, token)
		}
	}
}

func TestFalseClaimsCostEtcdFewQuestions(t *testing.T) {
	s, began := newScene(), time.Now()
	for range 1000 {
		_, _, err := s.get(t, authtoken.WithName(alices, "bob"))
		require.NoError(t, err)
	}
	require.LessOrEqual(t, float64(s.lookups), 21+20*time.Since(began).Seconds())
}

func TestAClaimThatCannotBeCheckedIsNotCalledInvalid(t *testing.T) {
	s := newScene()
	s.away = true
	_, _, err := s.get(t, authtoken.WithName(alices, "alice"))
	require.ErrorIs(t, err, upstream.ErrUnreachable)
}

func TestOnlyASimpleTokenThatStaysWithProxiesGetsAName(t *testing.T) {
	for _, c := range []struct {
		attach       bool
		token, given string
	}{{true, alices, authtoken.WithName(alices, "alice")}, {true, "a.b.c", "a.b.c"}, {false, alices, alices}} {
		s := newScene()
		s.stage.Attach = c.attach
		auth := pb.NewAuthClient(s.Conn(calltest.Answers(&pb.AuthenticateResponse{Token: c.token}), s.stage))
		resp, err := auth.Authenticate(t.Context(), &pb.AuthenticateRequest{Name: "alice"})
		require.NoError(t, err)
		require.Equal(t, c.given, resp.Token)
	}
}
