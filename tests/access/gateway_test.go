package access

import (
	"bufio"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/textproto"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/version"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	// particular matches what differs between two clusters or two moments.
	particular = regexp.MustCompile(`"(cluster_id|member_id|raft_term)":"\d+"|"TTL":"5\d\d"`)
	// spacing matches what protojson varies from one program to the next.
	spacing = regexp.MustCompile(`[ \x{a0}]`)
	// decoderFault matches why JSON does not fit its message, in the words of protojson or of etcd before 3.6.
	decoderFault = regexp.MustCompile(`"(proto:|illegal base64|json: cannot unmarshal)([^"\\]|\\.)*"`)
)

func normalized(reply string) string {
	return particular.ReplaceAllString(spacing.ReplaceAllString(reply, ""), "")
}

func TestTheGatewayAnswersAsEtcdsDoes(t *testing.T) {
	t.Parallel()
	direct := rig.StartQuickEtcd(t).Addr
	proxied := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{rig.StartQuickEtcd(t).Addr}, Site: "log\nencode gzip"}).Addr
	old := rig.EtcdBefore(t, version.V3_6)
	value := func(size int) string {
		return `{"key":"Yg==","value":"` + base64.StdEncoding.EncodeToString(make([]byte, size)) + `"}`
	}
	for _, step := range []struct{ request, body string }{
		{"POST /version", ""},
		{"POST /v3/kv/put", `{"key":"YQ==","value":"MQ=="}`},
		{"POST /v3beta/kv/put", `{"key":"YQ==","value":"Mg==","prev_kv":true,"retry":{"unknown":1}}`},
		{"POST /v3/kv/put", value(100 << 10)},
		{"POST /v3/kv/put", value(1600 << 10)},
		{"POST /v3/kv/put", value(3 << 20)},
		{"POST /v3/kv/range", `{"key":"AA==","rangeEnd":"AA==","sort_order":"DESCEND","limit":"5"}`},
		{"POST /v3/kv/range", `{"key":"YQ==","revision":99}`},
		{"POST /v3/kv/range", `{}`},
		{"POST /v3/kv/range", ``},
		{"POST /v3/kv/range", `{"key":`},
		{"POST /v3/kv/range", `{"key":"not base64!"}`},
		{"POST /v3/kv/range", `[]`},
		{"GET /v3/kv/range", ""},
		{"POST /v3/kv/nothing", `{}`},
		{"POST /v3/kv/txn", `{"compare":[{"key":"YQ==","target":"VALUE","value":"Mg=="}],"success":[{"request_range":{"key":"YQ=="}}]}`},
		{"POST /v3/kv/txn", `{"success":[{}]}`},
		{"POST /v3/kv/deleterange", `{"key":"Yg=="}`},
		{"POST /v3/kv/compaction", `{"revision":3}`},
		{"POST /v3/kv/range", `{"key":"YQ==","revision":2}`},
		{"POST /v3/lease/grant", `{"ID":7,"TTL":599}`},
		{"POST /v3/lease/grant", `{"ID":7,"TTL":599}`},
		{"POST /v3/lease/keepalive", `{"ID":7}`},
		{"POST /v3/lease/keepalive", `{"ID":8}`},
		{"POST /v3/lease/keepalive", `{"ID":7}{"ID":7}`},
		{"POST /v3/lease/keepalive", ``},
		{"POST /v3/lock/lock", `{"name":"bA==","lease":7}`},
		{"POST /v3/kv/lease/timetolive", `{"ID":7,"keys":true}`},
		{"POST /v3/election/campaign", `{"name":"ZQ==","lease":7,"value":"MQ=="}`},
		{"POST /v3/election/leader", `{"name":"ZQ=="}`},
		{"POST /v3/lease/leases", `{}`},
		{"POST /v3/kv/lease/revoke", `{"ID":7}`},
		{"POST /v3/lease/revoke", `{"ID":7}`},
		{"POST /v3/maintenance/alarm", `{}`},
		{"POST /v3/auth/authenticate", `{"name":"root","password":"x"}`},
		{"POST /v3/auth/user/add", `{"name":"root","password":"x"}`},
		{"POST /v3/auth/user/grant", `{"user":"root","role":"root"}`},
		{"POST /v3/auth/enable", `{}`},
		{"POST /v3/auth/authenticate", `{"name":"root","password":"wrong"}`},
		{"POST /v3/kv/range", `{"key":"YQ=="}`},
		{"POST /v3/maintenance/snapshot", `{}`},
	} {
		method, path, _ := strings.Cut(step.request, " ")
		wantCode, want := fetch(t, method, direct, path, step.body)
		code, got := fetch(t, method, proxied, path, step.body)
		if old && decoderFault.MatchString(got) {
			want, got = decoderFault.ReplaceAllString(want, ""), decoderFault.ReplaceAllString(got, "")
		}
		require.Equal(t, normalized(want), normalized(got), "%s %.80s", step.request, step.body)
		require.Equal(t, wantCode, code, "%s %.80s", step.request, step.body)
	}
}

func TestVersionIsEtcds(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	requireVersionOf(t, etcd, startProxy(t, etcd.Addr, "", ""))
}

// requireVersionOf waits, because a new cluster raises its versions in steps.
func requireVersionOf(t *testing.T, etcd *rig.Etcd, proxy *rig.Proxy) {
	t.Helper()
	rig.Eventually(t, "/version to be etcd's", func() bool {
		_, want := fetch(t, http.MethodGet, etcd.Addr, "/version", "")
		code, got := proxy.GetSite("/version")
		require.Equal(t, http.StatusOK, code, got)
		return got == want
	})
}

// streamed posts to a streaming route, and returns a function that reads its
// next message.
func streamed(t *testing.T, addr, path string, body io.Reader, headers ...string) (next func() string) {
	t.Helper()
	resp, err := request(rig.Bounded(t), httpClient(t), http.MethodPost, "http://"+addr+path, body, headers...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = resp.Body.Close() })
	require.Equal(t, http.StatusOK, resp.StatusCode)
	require.False(t, resp.Uncompressed, "some clients take each chunk for one message")
	lines := bufio.NewReader(resp.Body)
	return func() string {
		line, err := lines.ReadString('\n')
		require.NoError(t, err)
		require.True(t, json.Valid([]byte(line)), line)
		return normalized(line)
	}
}

func TestGatewayStreamsDeliverEachMessageAsEtcdsDo(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Site: "log\nencode gzip {\nminimum_length 1\n}"})
	admin, elections := etcd.Client(), v3electionpb.NewElectionClient(rig.Conn(t, etcd.Addr))
	won, err := elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte("e"), Lease: int64(grant(t, admin))})
	require.NoError(t, err)
	rig.Eventually(t, "the mirror to have the campaign", func() bool { return proxy.Metric("caddy_etcd_revision") == float64(won.Header.Revision) })

	for path, body := range map[string]string{
		"/v3/watch":            `{"create_request":{"key":"ZQ==","range_end":"Zg==","prev_kv":true}}`,
		"/v3beta/watch":        `{"create_request":{"key":"ZQ==","range_end":"Zg==","watch_id":7}}`,
		"/v3/election/observe": `{"name":"ZQ=="}`,
	} {
		direct, proxied := streamed(t, etcd.Addr, path, strings.NewReader(body)), streamed(t, proxy.Addr, path, strings.NewReader(body))
		require.Equal(t, direct(), proxied(), path)
		for _, size := range []int{1, 100 << 10, 2} {
			rig.Must(t)(elections.Proclaim(ctx, &v3electionpb.ProclaimRequest{Leader: won.Leader, Value: make([]byte, size)}))
			require.Equal(t, direct(), proxied(), path)
		}
	}
	rig.Eventually(t, "both watches to be counted", func() bool { return proxy.Metric("caddy_etcd_watches") == 2 })
}

func TestEachChunkOfAGatewayWatchIsOneMessage(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Site: "log\nencode gzip"})
	conn, err := net.Dial("tcp", proxy.Addr)
	require.NoError(t, err)
	context.AfterFunc(rig.Bounded(t), func() { _ = conn.Close() })
	const create = `{"create_request":{"key":"YQ=="}}`
	rig.Must(t)(fmt.Fprintf(conn, "POST /v3/watch HTTP/1.1\r\nHost: %s\r\nAccept-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s", proxy.Addr, len(create), create))
	wire := textproto.NewReader(bufio.NewReader(conn))
	rig.Must(t)(wire.ReadLine())
	rig.Must(t)(wire.ReadMIMEHeader())

	admin := etcd.Client()
	for _, next := range []int{1, 3 << 10, 200 << 10, 1, 1} {
		line, err := wire.ReadLine()
		require.NoError(t, err)
		size, err := strconv.ParseInt(line, 16, 32)
		require.NoError(t, err)
		chunk := make([]byte, int(size)+len("\r\n"))
		rig.Must(t)(io.ReadFull(wire.R, chunk))
		require.True(t, json.Valid(chunk), "a chunk of %d bytes: %.40q", size, chunk)
		rig.Put(t, admin, "a", strings.Repeat("x", next))
	}
}

func TestAGatewayWatchTakesRequestsWhileItAnswers(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	proxy := startProxy(t, etcd.Addr, "", "")
	body, requests := io.Pipe()
	t.Cleanup(func() { _ = requests.Close() })
	next := streamed(t, proxy.Addr, "/v3/watch", io.MultiReader(strings.NewReader(`{"create_request":{"key":"YQ==","watch_id":7}}`), body))
	require.Contains(t, next(), `"created":true`)
	rig.Put(t, etcd.Client(), "a", "1")
	require.Contains(t, next(), `"value":"MQ=="`)
	rig.Must(t)(io.WriteString(requests, `{"cancel_request":{"watch_id":7}}`))
	require.Contains(t, next(), `"canceled":true`)
}

func TestAGatewayWatchEndsWithItsClient(t *testing.T) {
	t.Parallel()
	proxy := startProxy(t, rig.StartQuickEtcd(t).Addr, "", "")
	for _, rest := range []string{"", "\n", "not JSON" + strings.Repeat(" ", 64<<10)} {
		body := strings.NewReader(`{"create_request":{"key":"YQ=="}}` + rest)
		resp, err := request(rig.Bounded(t), httpClient(t), http.MethodPost, "http://"+proxy.Addr+"/v3/watch", body)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		rig.Eventually(t, fmt.Sprintf("a stream to end whose request goes on with %.8q", rest), func() bool { return proxy.Metric("caddy_etcd_streams") == 0 })
	}
}

func TestAGatewayStreamMayEndBeforeItsRequest(t *testing.T) {
	t.Parallel()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{rig.StartQuickEtcd(t).Addr}, Site: "log", Handler: "read_only"})
	var h1, h2c http.Protocols
	h1.SetHTTP1(true)
	h2c.SetUnencryptedHTTP2(true)
	for _, protocols := range []*http.Protocols{&h1, &h2c} {
		client := httpClient(t)
		client.Transport.(*http.Transport).Protocols = protocols
		post := func(path string, body io.Reader, want int) {
			resp, err := request(rig.Bounded(t), client, http.MethodPost, "http://"+proxy.Addr+path, body)
			require.NoError(t, err, protocols)
			reply, err := io.ReadAll(resp.Body)
			require.NoError(t, errors.Join(err, resp.Body.Close()))
			require.Equal(t, want, resp.StatusCode, "%s: %s", protocols, reply)
		}
		for range 100 {
			post("/v3/lease/keepalive", strings.NewReader(strings.Repeat(`{"ID":7}`, 200)), http.StatusForbidden)
			post("/v3/kv/range", strings.NewReader(`{"key":"YQ=="}`), http.StatusOK)
		}
		unfinished, requests := io.Pipe()
		if rig.EtcdBefore(t, version.V3_6) {
			// Its gateway answers nothing before the first message.
			go func() { _, _ = io.WriteString(requests, `{"ID":7}`) }()
		}
		post("/v3/lease/keepalive", unfinished, http.StatusForbidden)
		require.NoError(t, requests.Close())
	}
	require.True(t, proxy.Ready())
	require.NotContains(t, proxy.Log(), "panic")
}

func TestAnOversizedJSONRequestIsRefusedWithTheReason(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	proxy := startProxy(t, etcd.Addr, "", "max_request_size 64KiB")
	for path, format := range map[string]string{
		"/v3/kv/put": `{"key":"%s"}`,
		"/v3/watch":  `{"create_request":{"key":"%s"}}`,
	} {
		// The first is too large as a message, the second already as JSON.
		for _, size := range []int{65 << 10, 200 << 10} {
			code, reply := fetch(t, http.MethodPost, proxy.Addr, path, fmt.Sprintf(format, base64.StdEncoding.EncodeToString(make([]byte, size))))
			require.Equal(t, http.StatusTooManyRequests, code, "%s, %d bytes: %s", path, size, reply)
			require.Contains(t, reply, "larger than max", "%s, %d bytes", path, size)
		}
	}
	require.Empty(t, keys(t, etcd.Client()))
	code, _ := fetch(t, http.MethodPost, proxy.Addr, "/v3/kv/put", `{"key":"`+base64.StdEncoding.EncodeToString(make([]byte, 63<<10))+`"}`)
	require.Equal(t, http.StatusOK, code)
}

func TestBasicAuthIsForCaddyAndATokenForEtcd(t *testing.T) {
	t.Parallel()
	etcd := rig.StartQuickEtcd(t)
	rig.EnableAuth(t, etcd.Client(), password("root"), mirrorUser)
	proxy := startProxy(t, etcd.Addr, credential("mirror"), "")
	token, basic := login(t, rig.Conn(t, proxy.Addr), "root"), "Basic dXNlcjpwYXNz"
	code, reply := fetch(t, http.MethodPost, proxy.Addr, "/v3/kv/range", `{"key":"YQ=="}`, "Authorization", basic, "Grpc-Metadata-Token", token)
	require.Equal(t, http.StatusOK, code, reply)
	_, reply = fetch(t, http.MethodPost, proxy.Addr, "/v3/kv/range", `{"key":"YQ=="}`, "Authorization", basic)
	require.Contains(t, reply, "user name is empty")
}
