package discovery

import (
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestRequestsOutsideTheProtocolAreRefused(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	d := startOn(t, store, "")
	ctx, conn := rig.Bounded(t), rig.Conn(t, d.Addr)
	kv, token := pb.NewKVClient(conn), d.Mint(3)
	root, members := "/_etcd/registry/"+token, membersKey(token)
	register(t, d, token, 1)
	_, err := store.Client().Put(ctx, "secret", "x")
	require.NoError(t, err)
	before := dump(t, store.Client())

	end := clientv3.GetPrefixRangeEnd
	foreignRanges := [][2]string{
		{"secret", ""}, {"\x00", "\x00"}, {members, "\x00"}, {members, end(root)}, {sizeKey(token), "\x00"},
		{"/_etcd/registry/", end("/_etcd/registry/")}, {root[:len(root)-1], end(root[:len(root)-1])}, {root + "/", end(root + "/")},
		{root + "/_config/meta", ""}, {"/_etcd/discovery/", end("/_etcd/discovery/")}, {root + "/../../../secret", ""},
	}

	t.Run("every other gRPC method", func(t *testing.T) {
		methods := []string{"/v3lockpb.Lock/Lock", "/v3electionpb.Election/Campaign", "/etcdserverpb.KV/Future"}
		services := pb.File_rpc_proto.Services()
		for i := range services.Len() {
			for j := range services.Get(i).Methods().Len() {
				methods = append(methods, fmt.Sprintf("/%s/%s", services.Get(i).FullName(), services.Get(i).Methods().Get(j).Name()))
			}
		}
		require.Contains(t, methods, pb.Maintenance_Snapshot_FullMethodName)
		// An empty request is outside the protocol for its own methods too.
		for _, method := range methods {
			require.Equal(t, codes.PermissionDenied, status.Code(conn.Invoke(ctx, method, &emptypb.Empty{}, &emptypb.Empty{})), method)
		}
	})

	t.Run("ranges", func(t *testing.T) {
		key, rangeEnd := []byte(members), []byte(end(members))
		reqs := []*pb.RangeRequest{{Key: key, RangeEnd: rangeEnd, Revision: 1}, {Key: key, RangeEnd: rangeEnd, Limit: 1}}
		for _, r := range foreignRanges {
			reqs = append(reqs, &pb.RangeRequest{Key: []byte(r[0]), RangeEnd: []byte(r[1])})
		}
		for _, req := range reqs {
			_, err := kv.Range(ctx, req)
			require.Equal(t, codes.PermissionDenied, status.Code(err), "%v", req)
		}
	})

	t.Run("watches", func(t *testing.T) {
		stream, err := pb.NewWatchClient(conn).Watch(ctx)
		require.NoError(t, err)
		refusal := func(key, end string) string {
			create := &pb.WatchCreateRequest{Key: []byte(key), RangeEnd: []byte(end)}
			require.NoError(t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
			resp, err := stream.Recv()
			require.NoError(t, err)
			require.True(t, resp.Created && resp.Canceled, "%v", create)
			return resp.CancelReason
		}
		for _, r := range foreignRanges {
			require.Contains(t, refusal(r[0], r[1]), "not part of the discovery protocol")
		}
		require.Contains(t, refusal(membersKey(unknownToken), end(membersKey(unknownToken))), "token is unknown")
	})

	t.Run("puts", func(t *testing.T) {
		value, key := []byte(registration(2)), []byte(memberKey(token, "2"))
		for _, req := range []*pb.PutRequest{
			{Key: []byte("secret"), Value: value}, {Key: []byte(sizeKey(token)), Value: []byte("9")},
			{Key: []byte(root + "/_config/meta"), Value: value}, {Key: []byte(members + "2"), Value: value},
			{Key: key, Value: value, Lease: 1}, {Key: key, Value: value, PrevKv: true}, {Key: key, IgnoreValue: true},
		} {
			_, err := kv.Put(ctx, req)
			require.Equal(t, codes.PermissionDenied, status.Code(err), "%v", req)
		}
		_, err := kv.Put(ctx, &pb.PutRequest{Key: []byte(memberKey(unknownToken, "2")), Value: value})
		require.Equal(t, codes.NotFound, status.Code(err))
		_, err = kv.Put(ctx, &pb.PutRequest{Key: key, Value: make([]byte, 1<<20)})
		require.Equal(t, codes.ResourceExhausted, status.Code(err))
	})

	t.Run("an unknown token is an empty range", func(t *testing.T) {
		for _, unknown := range []string{unknownToken, "short"} {
			resp, err := kv.Range(ctx, &pb.RangeRequest{Key: []byte(sizeKey(unknown))})
			require.NoError(t, err)
			require.Empty(t, resp.Kvs)
		}
	})

	t.Run("HTTP", func(t *testing.T) {
		value := form(registration(2))
		for _, c := range []struct {
			request, body string
			status        int
			says          string
		}{
			{"GET /", "", 404, "/new"},
			{"GET /v2/keys/secret", "", 404, "/new"},
			{"POST /v3/kv/range", "{}", 404, "/new"},
			{"GET /_etcd/registry?recursive=true", "", 404, "/new"},
			{"GET /" + unknownToken, "", 404, `"errorCode":100,"message":"Key not found"`},
			{"GET /" + unknownToken + "?wait=true", "", 404, "unknown, or has expired"},
			{"PUT /" + unknownToken + "/2", value, 404, "unknown, or has expired"},
			{"GET /" + token[1:], "", 404, "32 hex digits"},
			{"GET /mistyped/_config/size", "", 404, "32 hex digits"},
			{"GET /T/2", "", 404, "no member"},
			{"GET /T/_config", "", 403, "not part of"},
			{"GET /T/_config/meta", "", 403, "not part of"},
			{"GET /T/%2e%2e/%2e%2e/secret", "", 403, "not part of"},
			{"GET /T?wait=soon", "", 400, "wait must be"},
			{"GET /T?wait=true&waitIndex=-1", "", 400, "waitIndex must be"},
			{"PUT /T/_config/size", "value=9", 405, "not part of"},
			{"DELETE /T/_config/size", "", 405, "not part of"},
			{"DELETE /T?recursive=true", "", 405, "not part of"},
			{"POST /T", value, 405, "not part of"},
			{"PUT /T/2?ttl=5", value, 403, "ttl"},
			{"PUT /T/2?dir=true", "", 403, "dir"},
			{"PUT /T/1?prevExist=true", value, 403, "cannot be changed"},
			{"PUT /T/2/3", value, 403, "not part of"},
			{"PUT /T/2", form(strings.Repeat("x", 9000)), 400, "over 8192 bytes"},
			{"PUT /T/2", "value=%zz", 400, "not URL-encoded"},
			{"DELETE /new", "", 405, "not part of"},
			{"POST /new", `{"size":5}`, 400, "?size=N"},
		} {
			method, path, _ := strings.Cut(c.request, " ")
			status, body := d.Request(method, strings.Replace(path, "/T", "/"+token, 1), c.body)
			require.Equal(t, c.status, status, c.request)
			require.Contains(t, body, c.says, c.request)
		}
		open(t, http.MethodGet, d.URL+"/"+unknownToken, "", "text/html").text(t, http.StatusNotFound)
	})

	t.Run("sizes", func(t *testing.T) {
		for _, size := range []string{"", "0", "-1", "16", "3.5", "three", "99999999999999999999", "3&size=5"} {
			status, body := d.Request(http.MethodGet, "/new?size="+size, "")
			require.Equal(t, http.StatusBadRequest, status, size)
			require.Contains(t, body, "from 1 to 15")
		}
	})

	require.Equal(t, before, dump(t, store.Client()), "a refused request wrote something")

	t.Run("values", func(t *testing.T) {
		for _, c := range []struct{ id, value, says string }{
			{"2", "", "name=peerURL"},
			{"2", "m2", "name=peerURL"},
			{"2", "=http://127.0.0.1:2", "name=peerURL"},
			{"2", "m2=http://127.0.0.1", "name=peerURL"},
			{"2", registration(2) + "," + registration(3), "name=peerURL"},
			{"2", "m\n2=http://127.0.0.1:2", "control characters"},
			{"2", "m\xff=http://127.0.0.1:2", "UTF-8"},
			{"2", strings.Repeat("m", 2048) + registration(2), "the limit is 2048"},
			{"xyz", registration(2), "hex digits"},
		} {
			require.Contains(t, v2(t, http.StatusBadRequest, http.MethodPut, d.URL+"/"+token+"/"+c.id, form(c.value)).Cause, c.says)
			_, err := kv.Put(ctx, &pb.PutRequest{Key: []byte(memberKey(token, c.id)), Value: []byte(c.value)})
			require.Equal(t, codes.InvalidArgument, status.Code(err))
			require.ErrorContains(t, err, c.says)
		}
		require.Equal(t, []string{registration(1)}, listV2(t, d, token))
	})

	t.Run("a token keeps twenty short refusals", func(t *testing.T) {
		for i := range 30 {
			v2(t, http.StatusBadRequest, http.MethodPut, d.URL+"/"+token+"/2", form(fmt.Sprint(i, strings.Repeat("x", 4000))))
		}
		added := dump(t, store.Client())
		maps.DeleteFunc(added, func(key, _ string) bool { _, old := before[key]; return old })
		require.Len(t, added, 20)
		for key, value := range added {
			require.Contains(t, key, storedRoot(token)+"/_config/refused/")
			require.Less(t, len(value), 512)
		}
	})
}
