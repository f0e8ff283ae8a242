package count

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/stage/receive"
	"github.com/caddyetcd/caddy-etcd/internal/account"
)

const jwt = "header.alice.signature"

// tokens accepts only jwt, and counts the questions that cost etcd a call.
type tokens struct{ asked int }

func (k *tokens) UserOf(_ context.Context, token string, _, _ []byte) (string, bool) {
	k.asked++
	return "alice", token == jwt
}

func (*tokens) UserIfAccepted(_ string, outcome error) (string, bool) { return "alice", outcome == nil }

type fixture struct {
	calltest.Bench
	tokens tokens
	names  []account.Name
	ends   []string
}

func (f *fixture) kv(nameFirst bool, last call.Handler) pb.KVClient {
	return pb.NewKVClient(f.Bare(last, New(Options{
		Clients: &f.Clients, Tokens: &f.tokens, NameFirst: nameFirst,
		Named:    func(_ *http.Request, name account.Name) { f.names = append(f.names, name) },
		Finished: func(method string, code codes.Code) { f.ends = append(f.ends, method+" "+code.String()) },
	}), receive.Read{}))
}

func get(t *testing.T, kv pb.KVClient, token string) {
	_, _ = kv.Range(metadata.AppendToOutgoingContext(t.Context(), "token", token), &pb.RangeRequest{Key: []byte("k")})
}

func TestACallOnKeysProvesItsOwnToken(t *testing.T) {
	var f fixture
	kv := f.kv(false, calltest.Answers(nil))
	get(t, kv, jwt)
	get(t, kv, jwt)
	require.Equal(t, []account.Name{calltest.Caller, "user:alice"}, f.names)
	require.Zero(t, f.tokens.asked)
	require.Equal(t, []string{"KV/Range OK", "KV/Range OK"}, f.ends)
}

func TestEtcdIsAskedFirstWhereTheNameMatters(t *testing.T) {
	var f fixture
	kv := f.kv(true, calltest.Answers(nil))
	get(t, kv, jwt)
	get(t, kv, jwt)
	get(t, kv, "header.alice.forged")
	require.Equal(t, []account.Name{"user:alice", "user:alice", calltest.Caller}, f.names)
	require.Equal(t, 2, f.tokens.asked)
}

func TestACallThatEtcdRefusesProvesNothing(t *testing.T) {
	var f fixture
	kv := f.kv(false, calltest.Etcd(func(context.Context, proto.Message) (proto.Message, error) {
		return nil, rpctypes.ErrGRPCInvalidAuthToken
	}))
	get(t, kv, jwt)
	get(t, kv, jwt)
	require.Equal(t, []account.Name{calltest.Caller, calltest.Caller}, f.names)
	require.Equal(t, "KV/Range Unauthenticated", f.ends[0])
}
