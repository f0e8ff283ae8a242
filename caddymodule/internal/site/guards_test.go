package site

import (
	"crypto/sha256"
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	_ "github.com/caddyserver/caddy/v2/modules/standard"
	"github.com/stretchr/testify/require"
)

// subject stands in for etcd_proxy, which this package cannot import. Its argument is an option.
type subject struct {
	Option string `json:"option,omitempty"`
}

func (subject) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.etcd_proxy", New: func() caddy.Module { return new(subject) }}
}

func (*subject) ServeHTTP(http.ResponseWriter, *http.Request, caddyhttp.Handler) error { return nil }

func init() {
	caddy.RegisterModule(subject{})
	httpcaddyfile.RegisterHandlerDirective("etcd_proxy", func(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		s := new(subject)
		h.Next()
		h.Args(&s.Option)
		return s, nil
	})
	httpcaddyfile.RegisterDirectiveOrder("etcd_proxy", httpcaddyfile.Before, "respond")
}

// guardsIn adapts a Caddyfile with one server, in which "; " ends a line, and returns the guards
// of its etcd_proxy for a host. Nothing is provisioned.
func guardsIn(t *testing.T, caddyfile, host string) guards {
	t.Helper()
	text, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(strings.ReplaceAll(caddyfile, "; ", "\n")), nil)
	require.NoError(t, err)
	var config struct {
		Apps struct {
			HTTP struct{ Servers map[string]json.RawMessage }
		}
	}
	require.NoError(t, json.Unmarshal(text, &config))
	require.Len(t, config.Apps.HTTP.Servers, 1)
	c := new(serverConfig)
	for _, to := range []any{c, &c.fields, &c.server} {
		require.NoError(t, decode(config.Apps.HTTP.Servers["srv0"], to))
	}
	c.Routes, c.Errors.Routes = c.inline(c.Routes, nil), c.inline(c.Errors.Routes, nil)

	handler := new(subject)
	var linkSubject func([]routeConfig)
	linkSubject = func(routes []routeConfig) {
		for _, route := range routes {
			for i, h := range route.Handle {
				if h.name == "etcd_proxy" && h.fields["option"] != "twin" {
					route.Handle[i].module = handler
				}
				linkSubject(h.routes)
			}
		}
	}
	linkSubject(c.Routes)
	linkSubject(c.Errors.Routes)
	require.Contains(t, c.hostsOf(handler), host)
	g, err := c.guardsOf(handler, host)
	require.NoError(t, err)
	require.NotEqual(t, [sha256.Size]byte{}, g.digest)
	return g
}

// versions returns the two texts in one that has "<old|new>" where they differ.
func versions(text string) (before, after string) {
	head, rest, found := strings.Cut(text, "<")
	if !found {
		return text, text
	}
	older, rest, _ := strings.Cut(rest, "|")
	newer, rest, _ := strings.Cut(rest, ">")
	before, after = versions(rest)
	return head + older + before, head + newer + after
}

func TestWhichChangesOfASiteAlterTheDigest(t *testing.T) {
	const (
		guard = "&(guard) {; request_header X-Role <old|new>; }; "
		api   = "&(api) {; etcd_proxy; }; "
	)
	for name, c := range map[string]struct {
		named, site, others string
		alters              bool
	}{
		"a guard added":         {site: "<|basic_auth {; ann hash; }; >etcd_proxy", alters: true},
		"a guard's option":      {site: "forward_auth 127.0.0.1:1 {; uri /<old|new>; }; etcd_proxy", alters: true},
		"a guard's matcher":     {site: "@no remote_ip 127.0.0.<2|3>; abort @no; etcd_proxy", alters: true},
		"a guard of other path": {site: "error /<old|new> 403; etcd_proxy", alters: true},
		"vars":                  {site: "vars role <old|new>; etcd_proxy", alters: true},
		"rewrite":               {site: "rewrite /<old|new> /v3/watch; etcd_proxy", alters: true},
		"an unknown module":     {site: "templates {; mime text/<old|new>; }; etcd_proxy", alters: true},
		"an allowed origin":     {site: "header Access-Control-Allow-Origin https://<old|new>; etcd_proxy", alters: true},
		"a capture":             {site: "@key header_regexp key X-Key (<old|new>); header @key X-Seen yes; @no vars {re.key.1} a; abort @no; etcd_proxy", alters: true},
		"its own matcher":       {site: "etcd_proxy /<old|new>/*", alters: true},
		"a harmless sibling":    {site: "handle /<old|new>/* {; encode gzip; }; handle {; etcd_proxy; }", alters: true},
		"a sibling's group":     {site: "<route|handle> /a {; vars a a; }; handle {; etcd_proxy; }", alters: true},
		"an earlier twin":       {site: "<|etcd_proxy /a twin; >etcd_proxy", alters: true},
		"a late respond":        {site: "@no remote_ip 127.0.0.<2|3>; respond @no 403; etcd_proxy", alters: true},
		"a late abort":          {site: "<|abort /a; >handle {; etcd_proxy; }", alters: true},
		"an invoked guard":      {named: guard, site: "invoke guard; etcd_proxy", alters: true},
		"a nested invoke":       {named: guard + "&(outer) {; invoke guard; }; ", site: "invoke outer; etcd_proxy", alters: true},
		"an invoke in a module": {named: guard, site: "route {; reverse_proxy 127.0.0.1:1 {; handle_response {; invoke guard; }; }; etcd_proxy; }", alters: true},
		"a second invoke":       {named: api, site: "route {; invoke /a api; vars a <old|new>; invoke api; }", alters: true},
		"a loop":                {named: "&(loop) {; route {; etcd_proxy /a; vars a <old|new>; invoke /b loop; }; }; ", site: "invoke loop", alters: true},
		"in an error route":     {site: "error <old|new> 503; handle_errors {; etcd_proxy; }", alters: true},
		"inside a module":       {site: "reverse_proxy 127.0.0.1:1 {; handle_response {; abort /<old|new>; etcd_proxy; }; }", alters: true},

		"its own options":       {site: "etcd_proxy <old|new>"},
		"harmless handlers":     {site: "<|encode gzip; header X-A b; log_skip /health; log_append a b; log; >vars a a; etcd_proxy"},
		"a harmless matcher":    {site: "header /<old|new> X-A b; etcd_proxy"},
		"a route block":         {site: "<|route {; >vars a a; etcd_proxy<|; }>"},
		"a later route":         {site: "etcd_proxy; respond <old|new>; reverse_proxy /<old|new> 127.0.0.1:1"},
		"a later sibling":       {site: "handle /a {; etcd_proxy; }<|; handle {; abort; }>"},
		"a later invoke":        {named: guard, site: "route {; etcd_proxy; invoke guard; }"},
		"an error route":        {site: "etcd_proxy; handle_errors {; respond <old|new>; }"},
		"another site":          {site: "vars a a; etcd_proxy", others: "<|http://a.b.localhost:1 {; abort /a; }>"},
		"another site's groups": {site: "rewrite /a /b; etcd_proxy", others: "<|http://a.b.localhost:1 {; rewrite /a /b; }>"},
		"another invoker":       {named: api, site: "invoke api", others: "<|http://a.b.localhost:1 {; abort /a; invoke api; }>"},
	} {
		for _, host := range []string{anyHost, "own.localhost"} {
			t.Run(name+" at "+host, func(t *testing.T) {
				before, after := versions(c.named + "http://" + host + ":1 {; " + c.site + "; }; " + c.others)
				require.NotEqual(t, before, after)
				require.Equal(t, guardsIn(t, before, host).digest, guardsIn(t, before, host).digest)
				require.Equal(t, c.alters, guardsIn(t, before, host).digest != guardsIn(t, after, host).digest)
			})
		}
	}
}

func TestWhichChangesOfAServerAlterTheDigest(t *testing.T) {
	const own, certified = "a.localhost:1 {; etcd_proxy; }; ", "tls internal {; client_auth {; mode require; }; }"
	for text, alters := range map[string]bool{
		"{; servers {; trusted_proxies static 127.0.0.<2|3>/32; }; }; " + own:               true,
		"{; servers {; strict_sni_host <on|insecure_off>; }; }; " + own:                     true,
		"a.localhost:1 {; <|" + certified + "; >etcd_proxy; }":                              true,
		"a.localhost:1 {; tls internal {; protocols tls1.<2|3>; }; etcd_proxy; }":           true,
		"{; servers {; timeouts {; idle <1|2>h; }; }; }; " + own:                            false,
		"a.localhost:1<|, b.localhost:1> {; " + certified + "; etcd_proxy; }":               false,
		"a.localhost:1 {; " + certified + "; etcd_proxy; }; <|b.localhost:1 {; abort /; }>": false,
		"b.localhost:1 {; tls internal {; protocols tls1.<2|3>; }; }; " + own:               false,
	} {
		before, after := versions(text)
		require.Equal(t, alters, guardsIn(t, before, "a.localhost").digest != guardsIn(t, after, "a.localhost").digest, text)
	}
}

func TestThePlaceholdersOfTheEnvironmentCount(t *testing.T) {
	const site = "http://:1 {; @no header X-Key {env.GUARD_KEY}; abort @no; etcd_proxy; }"
	t.Setenv("GUARD_KEY", "old")
	before := guardsIn(t, site, anyHost).digest
	t.Setenv("GUARD_KEY", "new")
	require.NotEqual(t, before, guardsIn(t, site, anyHost).digest)
}

func TestWhichLaterRoutesAreGuards(t *testing.T) {
	const matchers = "@outside not remote_ip 127.0.0.1; @put method PUT; @other not path /metrics; @missing not file; "
	for site, isGuard := range map[string]bool{
		"etcd_proxy; respond @outside 403":                                            true,
		"etcd_proxy /health; respond @outside 404":                                    true,
		"etcd_proxy; respond @outside Forbidden":                                      true,
		"etcd_proxy; respond @put 405":                                                true,
		"etcd_proxy; respond /v3/kv/put 404":                                          true,
		"etcd_proxy; respond @other 404":                                              true,
		"etcd_proxy /health; respond @other 403":                                      true,
		"handle {; etcd_proxy; }; abort @put":                                         true,
		"handle {; etcd_proxy; }; error @put no":                                      true,
		"handle {; etcd_proxy; }; route @put {; header A b; abort; }":                 true,
		"handle {; etcd_proxy; }; route /v3/* {; error @outside 403; }":               true,
		"etcd_proxy /a; etcd_proxy @put twin; respond @put 403":                       true,
		"handle {; etcd_proxy; }; route @put {; rewrite * /a; vars a a; error 403; }": true,

		"etcd_proxy; respond 403":                                           false,
		"etcd_proxy; respond /robots.txt none":                              false,
		"etcd_proxy; respond @put 204":                                      false,
		"etcd_proxy /health; respond @other 404":                            false,
		"handle /a {; etcd_proxy; }; error @missing 404":                    false,
		"handle /a {; etcd_proxy; }; abort":                                 false,
		"handle /a {; etcd_proxy; }; handle @outside {; abort; }":           false,
		"handle /a {; etcd_proxy; }; route /* {; file_server; error 404; }": false,
	} {
		late := guardsIn(t, "http://:1 {; "+matchers+site+"; }", anyHost).late
		require.Equal(t, isGuard, len(late) > 0, site)
	}
}
