package access

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// The tests in this file are of what changed between releases of etcd. Each
// compares the proxy with etcd, and also says what each release does, so that it
// is known to reach the difference. .ci/compare runs them on the older releases.

// gateways is an etcd and a proxy of it.
type gateways struct{ etcd, proxy string }

// post requires the same answer from both, and returns etcd's.
func (g gateways) post(t *testing.T, path, body string, headers ...string) (code int, reply string) {
	t.Helper()
	wantCode, want := fetch(t, http.MethodPost, g.etcd, path, body, headers...)
	code, got := fetch(t, http.MethodPost, g.proxy, path, body, headers...)
	require.Equal(t, normalized(want), normalized(got), "%s %s", path, body)
	require.Equal(t, wantCode, code, "%s %s", path, body)
	return wantCode, want
}

func TestGatewayErrorsHaveTheShapeOfEtcdsRelease(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	g := gateways{etcd.Addr, startProxy(t, etcd.Addr, credential("mirror"), "").Addr}
	_, unary := g.post(t, "/v3/kv/range", `{"key":"YQ=="}`)
	_, stream := g.post(t, "/v3/maintenance/snapshot", `{}`, "Authorization", login(t, rig.Conn(t, etcd.Addr), "mirror"))
	_, malformed := g.post(t, "/v3/lease/keepalive", `{"ID":]`)
	g.post(t, "/v3/lease/keepalive", `{"ID":8}{"ID":]`)

	if rig.EtcdBefore(t, version.V3_6) {
		require.JSONEq(t, `{"error":"etcdserver: user name is empty","code":3,"message":"etcdserver: user name is empty"}`, unary)
		require.Regexp(t, `^{"error":{"grpc_code":\d+,"http_code":\d+,"message":".*permission denied","http_status":".+"}}$`, stream)
		require.Contains(t, malformed, `"error":"invalid character`)
	} else {
		require.JSONEq(t, `{"code":3,"message":"etcdserver: user name is empty"}`, unary)
		require.JSONEq(t, `{"error":{"code":7,"message":"etcdserver: permission denied"}}`, stream)
		require.Empty(t, malformed)
	}
}

func TestTheGatewayIsAsLenientAsEtcd36(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	rig.Put(t, etcd.Client(), "a", "1")
	g := gateways{etcd.Addr, startProxy(t, etcd.Addr, "", "").Addr}
	const served, refused = http.StatusOK, http.StatusBadRequest
	old := rig.EtcdBefore(t, version.V3_6)
	for name, c := range map[string]struct {
		path, body string
		// before and since are etcd's statuses before 3.6 and from it on.
		before, since int
	}{
		"base64 with a trailing newline": {"/v3/kv/range", `{"key":"YQ==\n"}`, served, refused},
		"a repeated field":               {"/v3/kv/range", `{"key":"Yg==","key":"YQ=="}`, served, refused},
		"a field in both spellings":      {"/v3/kv/range", `{"key":"YQ==","keysOnly":true,"keys_only":false}`, served, refused},
		"a null body":                    {"/v3/lease/leases", `null`, served, refused},
		"two members of a oneof":         {"/v3/kv/txn", `{"compare":[{"key":"YQ==","version":1,"mod_revision":2}]}`, served, refused},
		"bytes as an array":              {"/v3/kv/range", `{"key":[97]}`, served, refused},
		"base64 without padding":         {"/v3/kv/range", `{"key":"YQ"}`, refused, served},
		"an unknown name in an enum":     {"/v3/kv/range", `{"key":"YQ==","sort_order":"SIDEWAYS"}`, refused, served},
		"deeply nested transactions": {
			"/v3/kv/txn", strings.Repeat(`{"success":[{"request_txn":`, 10) + `{}` + strings.Repeat(`}]}`, 10), served, served,
		},
	} {
		t.Run(name, func(t *testing.T) {
			if !old || c.before == c.since {
				code, reply := g.post(t, c.path, c.body)
				require.Equal(t, c.since, code, reply)
				return
			}
			code, reply := fetch(t, http.MethodPost, g.etcd, c.path, c.body)
			require.Equal(t, c.before, code, reply)
			code, reply = fetch(t, http.MethodPost, g.proxy, c.path, c.body)
			require.Equal(t, c.since, code, reply)
			require.Equal(t, code == refused, strings.HasPrefix(reply, `{"error":"`), reply)
		})
	}
}

func TestAGatewayStreamIsAsLenientAsEtcd36(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	g := gateways{etcd.Addr, startProxy(t, etcd.Addr, "", "").Addr}
	const repeated = `{"ID":7,"ID":8}`
	if rig.EtcdBefore(t, version.V3_6) {
		_, reply := fetch(t, http.MethodPost, g.proxy, "/v3/lease/keepalive", repeated)
		require.Regexp(t, `^{"error":".*duplicate field`, reply)
	} else {
		_, reply := g.post(t, "/v3/lease/keepalive", repeated)
		require.Empty(t, reply)
	}
}

func TestKeysOnlyShowsALeaseIfEtcdsReleaseDoes(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	admin := etcd.Client()
	rig.Put(t, admin, "a", "1", clientv3.WithLease(grant(t, admin)))
	proxy := startProxy(t, etcd.Addr, "", "reads mirror")

	req := &pb.RangeRequest{Key: []byte("a"), KeysOnly: true}
	want, err := pb.NewKVClient(rig.Conn(t, etcd.Addr)).Range(ctx, req)
	require.NoError(t, err)
	require.Equal(t, rig.EtcdBefore(t, version.V3_7), want.Kvs[0].Lease != 0)
	require.Equal(t, outcome(want, nil), outcome(pb.NewKVClient(rig.Conn(t, proxy.Addr)).Range(ctx, req)))
}
