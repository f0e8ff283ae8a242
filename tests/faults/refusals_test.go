package faults

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// aborted is the status of a request that got no reply.
const aborted = 0

// fetch makes a request on a connection of its own. A range is a POST, and all else a GET. The
// headers are pairs of name and value.
func fetch(t *testing.T, config *tls.Config, url string, headers ...string) (code int, body string) {
	t.Helper()
	return fetchVia(t, &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}, url, headers...)
}

func fetchVia(t *testing.T, transport http.RoundTripper, url string, headers ...string) (code int, body string) {
	t.Helper()
	method, content := http.MethodGet, ""
	if strings.HasSuffix(url, "/kv/range") {
		method, content = http.MethodPost, `{"key":"YQ=="}`
	}
	req, err := http.NewRequestWithContext(rig.Bounded(t), method, url, strings.NewReader(content))
	require.NoError(t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return aborted, err.Error()
	}
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, errors.Join(err, resp.Body.Close()))
	return resp.StatusCode, string(text)
}

// servedPaths has, for each of the plugin's directives, a path that it answers with 200.
var servedPaths = map[string]string{"etcd_proxy": "/v3/kv/range", "etcd_watch /config/": "/config", "etcd_discovery": "/new", "etcd_console": "/"}

func TestARefusalGuardsAHandlerThatCaddyRunsFirst(t *testing.T) {
	t.Parallel()
	proxy, _ := proxied(t, rig.ProxyOptions{})
	const outside = "@outside header X-From outside"
	for _, c := range []struct {
		// In site, OURS is one of the plugin's directives, and PATH what it serves under prefix.
		site, prefix string
		refusal      int
	}{
		{site: "respond @outside 403\nOURS", refusal: http.StatusForbidden},
		{site: "respond @outside 404\nOURS\nrespond fallback", refusal: http.StatusNotFound},
		{site: "error @outside 403\n" + block("handle", "OURS"), refusal: http.StatusForbidden},
		{site: "abort @outside\n" + block("handle", block("route", "OURS")) + "abort", refusal: aborted},
		{site: "error @outside 401\ninvoke ours", refusal: http.StatusUnauthorized},
		{site: block("handle @outside", "respond 403") + "invoke ours", refusal: http.StatusForbidden},
		{
			site:   block("@secret", "path /etcdPATH", "header X-From outside") + "error @secret 403\n" + block("handle_path /etcd/*", "OURS"),
			prefix: "/etcd", refusal: http.StatusForbidden,
		},
	} {
		var sites string
		urls := map[string]string{}
		for directive, path := range servedPaths {
			name, addr := strings.Fields(directive)[0], rig.Addr(t)
			fill := strings.NewReplacer("OURS", directive, "PATH", path, "ours", name+"_route")
			sites += fill.Replace(block("&(ours)", "OURS") + block("http://"+addr, outside, c.site))
			urls[directive] = "http://" + addr + c.prefix + path
		}
		proxy.Change(func(o *rig.ProxyOptions) { o.Sites = sites })
		for directive, url := range urls {
			code, body := fetch(t, nil, url, "X-From", "outside")
			assert.Equal(t, c.refusal, code, "%s in\n%s\n%s", directive, c.site, body)
			code, body = fetch(t, nil, url)
			assert.Equal(t, http.StatusOK, code, "%s in\n%s\n%s", directive, c.site, body)
			assert.NotEqual(t, "fallback", body)
		}
	}

	t.Run("over gRPC", func(t *testing.T) {
		proxy.Change(func(o *rig.ProxyOptions) {
			o.Sites, o.Site = "", "@outside not remote_ip 127.0.0.3\nrespond @outside 403"
		})
		conn := rig.Conn(t, proxy.Addr)
		_, err := pb.NewKVClient(conn).Range(rig.Bounded(t), &pb.RangeRequest{Key: []byte("a")})
		require.Equal(t, codes.PermissionDenied, status.Code(err), err)
		_, err = openStream(metadata.NewOutgoingContext(rig.Bounded(t), nil), t, conn).Recv()
		require.Equal(t, codes.PermissionDenied, status.Code(err), err)
	})

	t.Run("but not the fallback that grpc-proxy prints", func(t *testing.T) {
		addr := rig.Addr(t)
		proxy.Change(func(o *rig.ProxyOptions) {
			o.Sites = block("http://"+addr, "rewrite /proxy/health /health", "metrics /metrics", "metrics /proxy/metrics",
				"@health path /health /livez /readyz", "etcd_proxy @health", "@other not path /metrics /proxy/metrics", "respond @other 404")
		})
		for path, want := range map[string]int{"/health": 200, "/proxy/health": 200, "/readyz": 200, "/metrics": 200, "/v3/kv/range": 404} {
			code, body := fetch(t, nil, "http://"+addr+path)
			require.Equal(t, want, code, "%s: %s", path, body)
		}
	})
}

func TestANamedRouteThatCaddyWouldCutIsRefused(t *testing.T) {
	t.Parallel()
	const header, matcher = "header X-A b", "@a path /a"
	password := basicAuth("", "ann")
	cut := block("&(guard)", header, password)
	site := func(lines ...string) string { return block("http://127.0.0.1:1", lines...) }
	for name, c := range map[string]struct {
		sites   string
		refused bool
	}{
		"a guard":            {cut + site("invoke guard", "etcd_proxy"), true},
		"of a nested watch":  {cut + site(block("handle /a", "invoke /a guard", "etcd_watch /config/")), true},
		"by way of another":  {cut + block("&(api)", block("route", "invoke guard", "etcd_console")) + site("invoke api"), true},
		"the handler itself": {block("&(guard)", password, "etcd_discovery") + site("invoke guard"), true},
		"a shared matcher":   {block("&(guard)", matcher, header, password) + site(matcher, "invoke guard", "etcd_proxy"), true},
		"in a route block":   {block("&(guard)", block("route", header, password)) + site("invoke guard", "etcd_proxy"), false},
		"with a matcher":     {block("&(guard)", "header /a X-A b", password) + site("invoke guard", "etcd_proxy"), false},
		"of another site":    {cut + block("http://127.0.0.1:2", "invoke guard") + site("etcd_proxy"), false},
	} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "sites"), []byte(c.sites), 0o600))
		require.NoError(t, os.WriteFile(filepath.Join(dir, "Caddyfile"), []byte(block("", block("etcd", "embedded"))+"import sites\n"), 0o600))
		out, err := exec.CommandContext(rig.Bounded(t), rig.Binary(t, "caddy"), "adapt", "--config", filepath.Join(dir, "Caddyfile")).CombinedOutput()
		if c.refused {
			require.Error(t, err, name)
			require.Contains(t, string(out), fmt.Sprintf("at %s:1: Caddy would keep one of its directives", filepath.Join(dir, "sites")), name)
		} else {
			require.NoError(t, err, "%s: %s", name, out)
			require.Equal(t, name != "of another site", strings.Contains(string(out), "http_basic"), "%s: %s", name, out)
		}
	}
}
