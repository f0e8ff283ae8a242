package member

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/auth"
	"go.uber.org/zap"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func startAlone(t *testing.T, cfg Config) *Member {
	t.Helper()
	dir, err := OpenDir(t.TempDir())
	require.NoError(t, err)
	m, err := Start(t.Context(), dir, cfg, Bootstrap{}, zap.NewNop())
	require.NoError(t, err)
	t.Cleanup(func() { m.Close(); _ = dir.Close() })
	<-m.etcd.Server.ReadyNotify()
	return m
}

func TestATokenWithoutAPrefixWorksAtNoPort(t *testing.T) {
	clientAddr, peerAddr := rig.Addr(t), rig.Addr(t)
	m := startAlone(t, Config{Name: "only", ClientURL: "http://" + clientAddr, PeerURL: "http://" + peerAddr})
	client, conn := rig.Client(t, clientAddr), rig.Conn(t, clientAddr)
	rig.EnableAuth(t, client, "secret")

	// This is how etcd applies a login that another member took.
	login := func(prefix string) string {
		ctx := context.WithValue(t.Context(), auth.AuthenticateParamIndex{}, uint64(1))
		resp, err := m.etcd.Server.AuthStore().Authenticate(context.WithValue(ctx, auth.AuthenticateParamSimpleTokenPrefix{}, prefix), "root", "")
		require.NoError(t, err)
		return resp.Token
	}
	guess, proper := login(""), login("random")
	require.Equal(t, ".1", guess)

	post := func(url, header, token string) string {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(`{"key":"aw=="}`))
		require.NoError(t, err)
		req.Header.Set(header, token)
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return string(body)
	}
	gateway, promote := "http://"+clientAddr+"/v3/kv/range", "http://"+peerAddr+"/members/promote/1"
	for token, valid := range map[string]bool{proper: true, "Bearer " + proper: true, guess: false, "Bearer " + guess: false} {
		for _, field := range []string{"token", "authorization"} {
			ctx := metadata.AppendToOutgoingContext(t.Context(), field, token)
			_, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte("k")})
			require.Equal(t, valid, err == nil, "%s: %v", token, err)
			require.Equal(t, !valid, strings.Contains(fmt.Sprint(err), "invalid auth token"), "%s: %v", token, err)

			ctx, cancel := context.WithCancel(ctx)
			watch, err := pb.NewWatchClient(conn).Watch(ctx)
			require.NoError(t, err)
			require.NoError(t, watch.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k")}}}))
			created, err := watch.Recv()
			cancel()
			require.NoError(t, err)
			require.Equal(t, !valid, created.Canceled, token)
		}
		for _, header := range []string{"Authorization", "Grpc-Metadata-Token"} {
			require.Equal(t, valid, strings.Contains(post(gateway, header, token), `"revision"`), token)
		}
		// Only root gets as far as being told that there is no such learner.
		require.Equal(t, valid, strings.Contains(post(promote, "Authorization", token), "ID not found"), token)
	}
}

func TestAMemberThatHasStoppedItselfRefusesReads(t *testing.T) {
	clientAddr := rig.Addr(t)
	m := startAlone(t, Config{Name: "only", ClientURL: "http://" + clientAddr, PeerURL: "http://" + rig.Addr(t)})
	kv := pb.NewKVClient(rig.Conn(t, clientAddr))
	_, err := kv.Put(t.Context(), &pb.PutRequest{Key: []byte("k")})
	require.NoError(t, err)

	// This is what a member does when it learns of its removal.
	m.etcd.Server.HardStop()
	_, err = kv.Range(t.Context(), &pb.RangeRequest{Key: []byte("k"), Serializable: true})
	require.ErrorIs(t, err, rpctypes.ErrGRPCStopped)
}

func TestAStreamStillLearnsThatTheLeaderIsLost(t *testing.T) {
	rig.Slow(t)
	clientAddr, peerAddr := rig.Addr(t), rig.Addr(t)
	startAlone(t, Config{Name: "only", ClientURL: "http://" + clientAddr, PeerURL: "http://" + peerAddr})
	ctx := metadata.AppendToOutgoingContext(t.Context(), rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)
	watch, err := pb.NewWatchClient(rig.Conn(t, clientAddr)).Watch(ctx)
	require.NoError(t, err)
	require.NoError(t, watch.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k")}}}))
	_, err = watch.Recv()
	require.NoError(t, err)

	// A second voter that never starts takes the quorum away.
	_, err = rig.Client(t, clientAddr).MemberAdd(t.Context(), []string{"http://" + rig.Addr(t)})
	require.NoError(t, err)
	_, err = watch.Recv()
	require.ErrorIs(t, err, rpctypes.ErrGRPCNoLeader)
}
