//go:build interop

package interop

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A jsonReply is parsed, because the order of an error's fields and the spaces
// between them depend on the libraries that etcd was built with.
type jsonReply struct {
	status int
	body   map[string]any
}

func postJSON(t *testing.T, addr, path, body string) jsonReply {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+addr+path, strings.NewReader(body))
	require.NoError(t, err)
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	require.NoError(t, err)
	defer func() { _ = resp.Body.Close() }()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	reply := jsonReply{status: resp.StatusCode}
	require.NoError(t, json.Unmarshal(text, &reply.body), "%s", text)
	return reply
}

func TestTheGatewaySpeaksAsThatOfEtcd34(t *testing.T) {
	etcd := startEtcd34(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "username root\npassword " + password, Handler: "reads mirror"})
	compare := func(path, body string, status int) map[string]any {
		t.Helper()
		want := postJSON(t, etcd.Addr, path, body)
		require.Equal(t, status, want.status, "%s %s: %v", path, body, want.body)
		require.Equal(t, want, postJSON(t, proxy.Addr, path, body), "%s %s", path, body)
		return want.body
	}
	postJSON(t, etcd.Addr, "/v3/lease/grant", `{"ID":7,"TTL":600}`)
	postJSON(t, etcd.Addr, "/v3/kv/put", `{"key":"YQ==","value":"MQ==","lease":7}`)

	require.Contains(t, compare("/v3/kv/range", `{"key":"YQ=="}`, http.StatusOK), "kvs")
	require.Contains(t, compare("/v3/kv/range", `{"key":"YQ==","keys_only":true}`, http.StatusOK), "kvs")
	require.Contains(t, compare("/v3/lease/leases", `{}`, http.StatusOK), "leases")
	require.Contains(t, compare("/v3/kv/range", `{}`, http.StatusBadRequest), "error")
	require.Contains(t, compare("/v3/watch", `{"create_request":]`, http.StatusInternalServerError), "error")

	rig.EnableAuth(t, etcd.Client(), password, readerUser)
	require.Contains(t, compare("/v3/maintenance/snapshot", `{}`, http.StatusInternalServerError)["error"], "grpc_code")
}

func TestTheGatewayFollowsAnUpgradeOfEtcd(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "etcd")
	require.NoError(t, os.Symlink(rig.EtcdRelease(t, "3.5"), binary))
	etcd := rig.Cluster(t, 1, rig.EtcdOptions{Binary: binary}).Members[0]
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}})
	refusal := func(addr string) jsonReply { return postJSON(t, addr, "/v3/kv/range", `{}`) }
	before := refusal(etcd.Addr)
	require.Contains(t, before.body, "error")
	require.Equal(t, before, refusal(proxy.Addr))

	require.NoError(t, os.Remove(binary))
	require.NoError(t, os.Symlink(rig.EtcdRelease(t, "3.6"), binary))
	etcd.Restart()
	etcd.WaitReady()
	after := refusal(etcd.Addr)
	require.NotContains(t, after.body, "error")
	rig.Eventually(t, "the proxy's error to be that of 3.6", func() bool { return reflect.DeepEqual(after, refusal(proxy.Addr)) })
}
