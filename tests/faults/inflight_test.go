package faults

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestClientsThatStallOnLargeMessagesHoldABoundedAmount(t *testing.T) {
	t.Parallel()
	const limit, large = 1 << 20, 400 << 10
	proxy, direct := proxied(t, rig.ProxyOptions{Handler: "max_in_flight_size 1MiB"})
	value := strings.Repeat("A", large)
	for _, key := range []string{"/large/1", "/large/2", "/large/3"} {
		_, err := direct.Put(bounded(t), key, value)
		require.NoError(t, err)
	}
	kv := pb.NewKVClient(rig.Conn(t, proxy.Addr))
	h2c := new(http.Protocols)
	h2c.SetUnencryptedHTTP2(true)
	web := &http.Transport{Protocols: h2c}
	t.Cleanup(web.CloseIdleConnections)
	post := func(ctx context.Context, path, contentType string, body io.Reader) (status int) {
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+proxy.Addr+path, body)
		req.Header.Set("Content-Type", contentType)
		resp, err := web.RoundTrip(req)
		if err != nil {
			return 0
		}
		defer resp.Body.Close()
		return resp.StatusCode
	}
	// unfinished sends the start of a request, and no more until ctx ends.
	unfinished := func(ctx context.Context, path, contentType, start string) {
		rest, never := io.Pipe()
		context.AfterFunc(ctx, func() { _ = never.Close() })
		go post(ctx, path, contentType, io.MultiReader(strings.NewReader(start), rest))
	}
	// Alone each of these passes, and beside a stalled client none does.
	refusals := func() (n int) {
		_, put := kv.Put(bounded(t), &pb.PutRequest{Key: []byte("/put"), Value: []byte(value)})
		_, get := kv.Range(bounded(t), &pb.RangeRequest{Key: []byte("/large/1")})
		for _, err := range []error{put, get} {
			if err != nil {
				require.Equal(t, codes.ResourceExhausted, status.Code(err))
				require.ErrorContains(t, err, "max_in_flight_size")
				n++
			}
		}
		for path, body := range map[string]string{"/v3/kv/put": `{"key":"L3B1dA==","value":"` + value + `"}`, "/v3/kv/range": `{"key":"L2xhcmdlLzE="}`} {
			if code := post(bounded(t), path, "application/json", strings.NewReader(body)); code != http.StatusOK {
				require.Equal(t, http.StatusTooManyRequests, code)
				n++
			}
		}
		return n
	}

	for name, stall := range map[string]func(context.Context){
		"a gRPC request": func(ctx context.Context) {
			unfinished(ctx, pb.KV_Put_FullMethodName, "application/grpc", string(rpc.AppendPrefix(nil, 2*limit))+strings.Repeat("A", limit))
		},
		"a JSON request": func(ctx context.Context) {
			unfinished(ctx, "/v3/kv/put", "application/json", `{"value":"`+strings.Repeat("A", limit))
		},
		"a reply": func(ctx context.Context) {
			call, err := narrowConn(t, proxy.Addr).NewStream(ctx, &grpc.StreamDesc{}, pb.KV_Range_FullMethodName)
			require.NoError(t, err)
			require.NoError(t, call.SendMsg(&pb.RangeRequest{Key: []byte("/large/"), RangeEnd: []byte("/large0")}))
		},
	} {
		rig.Eventually(t, "large calls to pass", func() bool { return refusals() == 0 })
		ctx, leave := context.WithCancel(t.Context())
		// A stalling call may itself be refused, if it meets one of the others.
		rig.Eventually(t, "large calls to be refused beside "+name, func() bool { stall(ctx); return refusals() == 4 })
		_, err := kv.Put(bounded(t), &pb.PutRequest{Key: []byte("/small"), Value: make([]byte, 32<<10)})
		require.NoError(t, err)
		leave()
	}
	rig.Eventually(t, "large calls to pass", func() bool { return refusals() == 0 })
}
