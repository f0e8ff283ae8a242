package access

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func startProxy(t *testing.T, upstream, cluster, handler string) *rig.Proxy {
	t.Helper()
	return rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{upstream}, Cluster: cluster, Handler: handler})
}

func grant(t *testing.T, c clientv3.Lease) clientv3.LeaseID {
	t.Helper()
	resp, err := c.Grant(rig.Bounded(t), 600)
	require.NoError(t, err)
	return resp.ID
}

// keys lists every key that c can see.
func keys(t *testing.T, c clientv3.KV) []string {
	t.Helper()
	resp, err := c.Get(rig.Bounded(t), "", clientv3.WithPrefix())
	require.NoError(t, err)
	var all []string
	for _, kv := range resp.Kvs {
		all = append(all, string(kv.Key))
	}
	return all
}

// events reads exactly n events, each as "PUT key=value" or "DELETE key=".
func events(t *testing.T, watch clientv3.WatchChan, n int) []string {
	t.Helper()
	var all []string
	for len(all) < n {
		resp, open := <-watch
		require.True(t, open, "the watch ended after %q", all)
		require.NoError(t, resp.Err())
		for _, e := range resp.Events {
			all = append(all, fmt.Sprintf("%s %s=%s", e.Type, e.Kv.Key, e.Kv.Value))
		}
	}
	require.Len(t, all, n)
	return all
}

// watching returns a watch that has been created.
func watching(t *testing.T, c clientv3.Watcher, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	t.Helper()
	watch := c.Watch(rig.Bounded(t), key, append(opts, clientv3.WithCreatedNotify())...)
	created := <-watch
	require.NoError(t, created.Err())
	require.True(t, created.Created)
	return watch
}

func as(ctx context.Context, token string) context.Context {
	if token == "" {
		return ctx
	}
	return metadata.AppendToOutgoingContext(ctx, "token", token)
}

// allowed is the verdict on a request that was served.
const allowed = "allowed"

// watchVerdict is allowed, or why a watch on the range was refused.
func watchVerdict(ctx context.Context, conn *grpc.ClientConn, key, end string) string {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	if err != nil {
		return err.Error()
	}
	create := &pb.WatchCreateRequest{Key: []byte(key), RangeEnd: []byte(end)}
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}) // Recv has the reason.
	resp, err := stream.Recv()
	switch {
	case err != nil:
		return "the stream ended: " + err.Error()
	case resp.Canceled:
		return resp.CancelReason
	}
	return allowed
}

// readVerdict is allowed, or why a serializable read of the range was refused.
func readVerdict(ctx context.Context, conn *grpc.ClientConn, key, end string) string {
	_, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte(key), RangeEnd: []byte(end), Serializable: true})
	if err != nil {
		return err.Error()
	}
	return allowed
}

// outcome is a call's result as text, to compare two servers by.
func outcome(resp proto.Message, err error) string {
	if err != nil {
		return status.Convert(err).String()
	}
	return prototext.Format(resp)
}

// httpClient does not use a proxy from the environment.
func httpClient(t *testing.T) *http.Client {
	transport := &http.Transport{}
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

// request makes an HTTP request with headers given as name, value, name, value.
func request(ctx context.Context, c *http.Client, method, url string, body io.Reader, headers ...string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		return nil, err
	}
	req.Header = rig.Header(headers...)
	return c.Do(req)
}

func fetch(t *testing.T, method, addr, path, body string, headers ...string) (code int, reply string) {
	t.Helper()
	resp, err := request(rig.Bounded(t), httpClient(t), method, "http://"+addr+path, strings.NewReader(body), headers...)
	require.NoError(t, err)
	defer func() { _ = resp.Body.Close() }()
	all, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(all)
}
