package faults

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func block(head string, lines ...string) string {
	return head + " {\n" + strings.Join(lines, "\n") + "\n}\n"
}

// yesServer returns the address of a service that lets everyone in.
func yesServer(t *testing.T) string {
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// Which changes alter the digest is tested beside its code. These are the shapes that lean on how
// Caddy provisions routes.
func TestEverythingBeforeTheHandlerIsAGuard(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	write(t, direct)
	addr, service := rig.Addr(t), yesServer(t)
	_, port, _ := strings.Cut(addr, ":")
	const plain = "\netcd_proxy\n"
	ann, bob := basicAuth("", "ann"), basicAuth("", "bob")

	// changed is a site in which the word OLD becomes NEW.
	changed := func(name, site string, ends bool) accessCase {
		return accessCase{name: name, before: site, after: strings.ReplaceAll(site, "OLD", "NEW"), ends: ends}
	}
	// named is a site whose named route "guard" has another user after the reload.
	named := func(name, site, more string, ends bool) accessCase {
		return accessCase{name: name, before: site, after: site, namedBefore: block("&(guard)", ann) + more, namedAfter: block("&(guard)", bob) + more, ends: ends}
	}
	forwardAuth := block("forward_auth "+service, "uri /OLD", "copy_headers X-User X-Role")
	api := block("&(api)", plain)
	asking := func(lines ...string) string {
		return block("reverse_proxy "+service, "method GET", "rewrite /", block("handle_response", lines...))
	}
	grouped := block("handle /a", "vars a a") + block("handle /b", "vars b b")
	everything := forwardAuth + ann + "\nvars stamp {time.now.unix_ms}\n" + grouped + plain

	requireAccessCases(t, proxy, direct, addr, []accessCase{
		changed("forward_auth", forwardAuth+plain, true),
		named("a guard before a named handler", block("route", "invoke guard", "invoke api"), api, true),
		named("a guard after the handler", block("route", plain, "invoke guard"), "", false),
		{
			name: "another site invokes the handler", before: "invoke api", after: "invoke api", namedBefore: api, namedAfter: api,
			others: block("http://a.localhost:"+port, bob, "invoke api"),
		},
		changed("the handler in an error route", "error /etcdserverpb.* OLD 503\n"+block("handle_errors", plain), true),
		changed("the handler inside a module", asking("@no header X-Key OLD", "abort @no", plain), true),
		changed("a respond that refuses", "@no header X-Key OLD\nrespond @no 403"+plain, true),
		changed("a respond that is a fallback", plain+"respond OLD", false),
		{name: "a site that renumbers the groups", before: everything, after: everything, others: block("http://a.localhost:"+port, grouped)},
	})
}

func TestANamedHandlerEndsOnlyTheStreamsOfTheSiteThatChanged(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	write(t, direct)
	addr := rig.Addr(t)
	_, port, _ := strings.Cut(addr, ":")
	load := func(guardOfB string) {
		proxy.Change(func(o *rig.ProxyOptions) {
			o.Sites = block("&(api)", "etcd_proxy") + block("http://a.localhost:"+port, "invoke api") + block("http://b.localhost:"+port, guardOfB, "invoke api")
		})
	}
	load("")
	a := open(t.Context(), t, rig.Conn(t, addr, grpc.WithAuthority("a.localhost")), wholePrefix(0)).read()
	b := open(t.Context(), t, rig.Conn(t, addr, grpc.WithAuthority("b.localhost")), wholePrefix(0)).read()
	load(basicAuth("", "bob"))
	requireOutcome(t, b, direct, true)
	requireOutcome(t, a, direct, false)
}

func TestAServersOptionsAreGuards(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	write(t, direct)
	for option, ends := range map[string]bool{
		"trusted_proxies static 127.0.0.2/32": true,
		"client_ip_headers X-Real-IP":         true,
		"strict_sni_host on":                  true,
		block("listener_wrappers", block("proxy_protocol", "allow 127.0.0.2/32")): true,
		block("timeouts", "idle 1h"): false,
	} {
		t.Run(strings.Fields(option)[0], func(t *testing.T) {
			load := func(option string) {
				proxy.Change(func(o *rig.ProxyOptions) { o.Global = block("servers", "protocols h1 h2 h2c", option) })
			}
			load(option)
			f := follow(t, proxy.Addr)
			load(option)
			requireOutcome(t, f, direct, false)
			load("")
			requireOutcome(t, f, direct, ends)
		})
	}
}

func TestAStreamEndsWhenAMatchersFileChanges(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "key")
	require.NoError(t, os.WriteFile(file, []byte("old"), 0o600))
	proxy, direct := proxied(t, rig.ProxyOptions{Site: "@no not header X-Key {file." + file + "}\nabort @no", NoWait: true})
	write(t, direct)
	f := open(metadata.AppendToOutgoingContext(t.Context(), "x-key", "old"), t, rig.Conn(t, proxy.Addr), wholePrefix(0)).read()
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	requireOutcome(t, f, direct, false)

	require.NoError(t, os.WriteFile(file, []byte("new"), 0o600))
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	requireOutcome(t, f, direct, true)
}

func TestAStreamEndsWhenAFileOfTrustedCertificatesChanges(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	write(t, direct)
	serverCert, serverKey, roots := rig.SelfSigned(t, "server")
	// The two have one name, so that only their keys tell them apart.
	oldCert, oldKey, _ := rig.SelfSigned(t, "client")
	newCert, _, _ := rig.SelfSigned(t, "client")
	pair, err := tls.LoadX509KeyPair(oldCert, oldKey)
	require.NoError(t, err)
	trusted := filepath.Join(t.TempDir(), "trusted.pem")
	trust := func(cert string) {
		text, err := os.ReadFile(cert)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(trusted, text, 0o600))
	}

	for name, clientAuth := range map[string]string{
		"authority": "trust_pool file " + trusted,
		"leaf":      "mode require\n" + block("verifier leaf", "file "+trusted),
	} {
		t.Run(name, func(t *testing.T) {
			addr := rig.Addr(t)
			_, port, _ := strings.Cut(addr, ":")
			load := func() {
				proxy.Change(func(o *rig.ProxyOptions) {
					o.Global = block("servers", "protocols h1 h2 h2c", "strict_sni_host insecure_off")
					o.Sites = block("https://:"+port, block("tls "+serverCert+" "+serverKey, block("client_auth", clientAuth)), "etcd_proxy")
				})
			}
			trust(oldCert)
			load()
			config := &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}
			f := open(t.Context(), t, rig.Conn(t, addr, grpc.WithTransportCredentials(credentials.NewTLS(config))), wholePrefix(0)).read()
			load()
			requireOutcome(t, f, direct, false)
			trust(newCert)
			load()
			requireOutcome(t, f, direct, true)
		})
	}
}

// get starts a request that fails the test if it outlasts its patience.
func get(t *testing.T, url string) *http.Response {
	t.Helper()
	req, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodGet, url, nil)
	require.NoError(t, err)
	req.Close = true
	req.Header.Set("Accept", "text/event-stream")
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, resp.StatusCode)
	return resp
}

func TestTheOtherHandlersHaveGuardsToo(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	addr, service := rig.Addr(t), yesServer(t)
	load := func(check, site string) {
		proxy.Change(func(o *rig.ProxyOptions) {
			o.Sites = block("&(guard)", block("forward_auth "+service, "uri "+check)) + block("http://"+addr, "invoke guard", site)
		})
	}
	// readUntil fails if the body ends first.
	readUntil := func(t *testing.T, body io.Reader, text string) {
		lines := bufio.NewScanner(body)
		for lines.Scan() {
			if strings.Contains(lines.Text(), text) {
				return
			}
		}
		require.Fail(t, "the response ended early", "waiting for %q: %v", text, lines.Err())
	}
	requireEnd := func(t *testing.T, resp *http.Response) {
		_, _ = io.Copy(io.Discard, resp.Body) // It may be cut off, which is an end too.
		require.NoError(t, resp.Request.Context().Err(), "the response went on")
	}

	t.Run("etcd_watch", func(t *testing.T) {
		const site = "etcd_watch /events /config/\n"
		load("/old", site)
		resp := get(t, "http://"+addr+"/events")
		defer resp.Body.Close()
		load("/old", "encode gzip\n"+site+"respond fallback")
		_, err := direct.Put(rig.Bounded(t), "/config/survived", "yes")
		require.NoError(t, err)
		readUntil(t, resp.Body, "survived")
		load("/new", site)
		requireEnd(t, resp)
	})

	t.Run("etcd_discovery", func(t *testing.T) {
		const site = "etcd_discovery"
		load("/old", site)
		created := get(t, "http://"+addr+"/new?size=3")
		defer created.Body.Close()
		token, err := io.ReadAll(created.Body)
		require.NoError(t, err)
		url := strings.TrimSpace(string(token))

		first := get(t, url+"?wait=true&recursive=true")
		defer first.Body.Close()
		load("/old", site)
		join, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodPut, fmt.Sprintf("%s/a1?prevExist=false&value=survived=http://%s", url, service), nil)
		require.NoError(t, err)
		join.Close = true
		joined, err := http.DefaultClient.Do(join)
		require.NoError(t, err)
		require.NoError(t, joined.Body.Close())
		require.Equal(t, http.StatusCreated, joined.StatusCode)
		readUntil(t, first.Body, "survived")

		second := get(t, url+"?wait=true&recursive=true")
		defer second.Body.Close()
		load("/new", site)
		requireEnd(t, second)
	})
}

func TestAStreamThatSurvivesAReloadStillCountsTowardsTheLimit(t *testing.T) {
	t.Parallel()
	proxy, _ := proxied(t, rig.ProxyOptions{Handler: "max_streams 1"})
	follow(t, proxy.Addr)
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	_, err := openStream(rig.Bounded(t), t, rig.Conn(t, proxy.Addr)).Recv()
	require.Equal(t, codes.ResourceExhausted, status.Code(err), err)
}
