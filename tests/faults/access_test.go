package faults

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// basicAuth admits user with the password "secret", on the paths of matcher.
func basicAuth(matcher, user string) string {
	return fmt.Sprintf("basic_auth %s {\n%s %s\n}", matcher, user, secretHash())
}

var secretHash = sync.OnceValue(func() []byte {
	hash, err := bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost)
	if err != nil {
		panic(err)
	}
	return hash
})

func asUser(ctx context.Context, user string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user+":secret")))
}

// An accessCase is a reload, and whether it ends a stream that was open before.
type accessCase struct {
	// before and after are the site's directives.
	name, before, after string
	// namedBefore and namedAfter are named routes.
	namedBefore, namedAfter string
	// others is further sites, which come with the reload.
	others string
	ends   bool
}

// requireAccessCases tries each case on a site at addr, with and without a host. In
// each, the stream must first survive a reload that changes nothing.
func requireAccessCases(t *testing.T, proxy *rig.Proxy, direct *clientv3.Client, addr string, cases []accessCase) {
	_, port, _ := strings.Cut(addr, ":")
	for _, c := range cases {
		for _, host := range []string{"", "127.0.0.1"} {
			t.Run(c.name+" at "+host, func(t *testing.T) {
				load := func(site, others string) {
					proxy.Change(func(o *rig.ProxyOptions) { o.Sites = fmt.Sprintf("%shttp://%s:%s {\n%s\n}", others, host, port, site) })
				}
				load(c.before, c.namedBefore)
				f := open(asUser(t.Context(), "ann"), t, rig.Conn(t, addr), wholePrefix(0)).read()
				load(c.before, c.namedBefore)
				requireOutcome(t, f, direct, false)
				load(c.after, c.namedAfter+c.others)
				requireOutcome(t, f, direct, c.ends)
			})
		}
	}
}

// requireOutcome requires that f ends cleanly, or that it goes on and misses nothing.
func requireOutcome(t *testing.T, f *follower, direct *clientv3.Client, ends bool) {
	t.Helper()
	if ends {
		f.requireUnavailable().requireStartOf(t, history(t, direct, f.from))
	} else {
		f.advance()
		f.requireAll(direct)
	}
}

func TestAStreamEndsWhenItsAccessMayHaveChanged(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	write(t, direct)
	addr, spare := rig.Addr(t), rig.Addr(t)
	_, port, _ := strings.Cut(addr, ":")
	const plain, watches = "etcd_proxy", "/etcdserverpb.Watch/*"
	with := func(option string) string { return "etcd_proxy {\n" + option + "\n}" }
	guarded := func(matcher, user string) string { return basicAuth(matcher, user) + "\n" + plain }
	blocking := func(network string) string { return "@blocked remote_ip " + network + "\nabort @blocked\n" + plain }
	refusing := func(value string) string { return "@bad header X-Key " + value + "\nabort @bad\n" + plain }
	under := func(name, host, handler string) string {
		return fmt.Sprintf("@%s host %s\nhandle @%s {\n%s\n}\n", name, host, name, handler)
	}
	sibling := under("b", "b.localhost", plain) + "handle /other {\nrespond other\n}\n"
	beside := func(user string) string {
		return "handle /other {\n" + basicAuth("", user) + "\n}\nhandle {\n" + plain + "\n}"
	}
	neighbour := func(text string) string { return "http://a.localhost:" + port + " {\n" + text + "\n}\n" }

	requireAccessCases(t, proxy, direct, addr, []accessCase{
		{name: "handler removed", before: plain, after: "respond gone", ends: true},
		{name: "namespace", before: plain, after: with("namespace /n"), ends: true},
		{name: "read_only", before: plain, after: with("read_only"), ends: true},
		{name: "basic_auth added", before: plain, after: guarded("", "ann"), ends: true},
		{name: "basic_auth changed", before: guarded("", "ann"), after: guarded("", "bob"), ends: true},
		{name: "basic_auth added on a path", before: plain, after: guarded(watches, "ann"), ends: true},
		{name: "basic_auth changed on a path", before: guarded(watches, "ann"), after: guarded(watches, "bob"), ends: true},
		{name: "basic_auth moved to its path", before: guarded("/other", "bob"), after: guarded(watches, "bob"), ends: true},
		{name: "addresses blocked", before: blocking("127.0.0.2"), after: blocking("127.0.0.1"), ends: true},
		{name: "headers refused", before: refusing("old"), after: refusing("new"), ends: true},
		{name: "handler removed beside its twin", before: under("a", "127.0.0.1", plain) + sibling, after: sibling, ends: true},
		{name: "a query refused", before: plain, after: "@bad query key=old\nerror @bad 403\n" + plain, ends: true},
		{name: "its path refused", before: plain, after: "handle " + watches + " {\nrespond 403\n}\n" + plain, ends: true},
		{name: "a route for another path", before: guarded("", "ann"), after: "handle /other {\nrespond other\n}\n" + guarded("", "ann"), ends: true},
		{name: "a sibling's basic_auth", before: beside("ann"), after: beside("bob"), ends: true},
		{name: "a header that refuses nobody", before: plain, after: "@old header X-Key old\nheader @old X-Old yes\n" + plain},
		{name: "progress_interval", before: plain, after: with("progress_interval 1m")},
		{name: "log and encode", before: plain, after: wrapped + "\n" + plain},
		{name: "basic_auth unchanged", before: guarded(watches, "ann"), after: guarded(watches, "ann")},
		{name: "a site on another port", before: plain, after: plain, others: siteSaying(spare, "new")},
		{name: "a guarded site on its port", before: plain, after: plain, others: neighbour(basicAuth("", "bob"))},
		{name: "a site on its guarded port", before: guarded(watches, "ann"), after: guarded(watches, "ann"), others: neighbour("respond new")},
	})
}

func TestAStreamEndsWhenAPasswordFileChanges(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "hash")
	require.NoError(t, os.WriteFile(file, secretHash(), 0o600))
	proxy, direct := proxied(t, rig.ProxyOptions{Site: "basic_auth /etcdserverpb.* {\nann {file." + file + "}\n}", NoWait: true})
	write(t, direct)
	for _, site := range []string{proxy.Options.Site, "basic_auth {\nann {file." + file + "}\n}"} {
		proxy.Change(func(o *rig.ProxyOptions) { o.Site = site })
		f := open(asUser(t.Context(), "ann"), t, rig.Conn(t, proxy.Addr), wholePrefix(0)).read()
		require.NoError(t, proxy.Reconfigure(proxy.Options))
		f.advance()

		// The salt makes it another hash.
		hash, err := bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(file, hash, 0o600))
		require.NoError(t, proxy.Reconfigure(proxy.Options))
		f.requireUnavailable()
	}
}

func TestOnlyItsOwnSitesClientCertificatesEndAStream(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	write(t, direct)
	addr := rig.Addr(t)
	_, port, _ := strings.Cut(addr, ":")
	const anyone, certified = "tls internal", "tls internal {\nclient_auth {\nmode require\n}\n}"
	load := func(own, neighbours string) {
		proxy.Change(func(o *rig.ProxyOptions) {
			o.Sites = fmt.Sprintf("a.localhost:%s {\n%s\netcd_proxy\n}\nb.localhost:%[1]s {\n%[3]s\nrespond b\n}", port, own, neighbours)
		})
	}
	load(anyone, anyone)
	config := &tls.Config{InsecureSkipVerify: true, ServerName: "a.localhost"}
	conn := rig.Conn(t, addr, grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	f := open(t.Context(), t, conn, wholePrefix(0)).read()

	load(anyone, certified)
	f.advance()
	f.requireAll(direct)
	load(certified, certified)
	f.requireUnavailable()
}

func TestOtherSitesAndRoutesKeepHeadersThatLookLikeTokens(t *testing.T) {
	t.Parallel()
	addr := rig.Addr(t)
	_, port, _ := strings.Cut(addr, ":")
	const echo = "respond {header.Grpc-Metadata-Token}"
	proxied(t, rig.ProxyOptions{Sites: fmt.Sprintf("http://:%s {\netcd_proxy\nhandle /app {\n%s\n}\n}\nhttp://app.localhost:%[1]s {\n%[2]s\n}", port, echo)})
	for host, path := range map[string]string{"127.0.0.1": "/app", "app.localhost": "/v3/kv/range"} {
		req, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodGet, "http://"+addr+path, nil)
		require.NoError(t, err)
		req.Host, req.Close = host, true
		req.Header.Set("Grpc-Metadata-Token", "theirs")
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, errors.Join(err, resp.Body.Close()))
		require.Equal(t, "theirs", string(body), host+path)
	}
}
