package faults

import (
	"context"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"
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

func TestAStreamEndsExactlyWhenItsAccessChanges(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	write(t, direct)
	addr, spare := rig.Addr(t), rig.Addr(t)
	_, port, _ := strings.Cut(addr, ":")
	const plain, watches = "etcd_proxy", "/etcdserverpb.Watch/*"
	with := func(option string) string { return "etcd_proxy {\n" + option + "\n}" }
	guarded := func(matcher, user string) string { return basicAuth(matcher, user) + "\n" + plain }
	blocking := func(network string) string { return "@blocked remote_ip " + network + "\nabort @blocked\n" + plain }
	neighbour := func(text string) string { return "http://a.localhost:" + port + " {\n" + text + "\n}\n" }

	for _, c := range []struct {
		name, before, after string
		// others is further sites, which come with the reload.
		others string
		ends   bool
	}{
		{name: "handler removed", before: plain, after: "respond gone", ends: true},
		{name: "namespace", before: plain, after: with("namespace /n"), ends: true},
		{name: "read_only", before: plain, after: with("read_only"), ends: true},
		{name: "basic_auth added", before: plain, after: guarded("", "ann"), ends: true},
		{name: "basic_auth changed", before: guarded("", "ann"), after: guarded("", "bob"), ends: true},
		{name: "basic_auth added on a path", before: plain, after: guarded(watches, "ann"), ends: true},
		{name: "basic_auth changed on a path", before: guarded(watches, "ann"), after: guarded(watches, "bob"), ends: true},
		{name: "basic_auth moved to its path", before: guarded("/other", "bob"), after: guarded(watches, "bob"), ends: true},
		{name: "addresses blocked", before: blocking("127.0.0.2"), after: blocking("127.0.0.1"), ends: true},
		{name: "progress_interval", before: plain, after: with("progress_interval 1m")},
		{name: "log and encode", before: plain, after: wrapped + "\n" + plain},
		{name: "basic_auth unchanged", before: guarded(watches, "ann"), after: guarded(watches, "ann")},
		{name: "a site on another port", before: plain, after: plain, others: siteSaying(spare, "new")},
		{name: "a guarded site on its port", before: plain, after: plain, others: neighbour(basicAuth("", "bob"))},
		{name: "a site on its guarded port", before: guarded(watches, "ann"), after: guarded(watches, "ann"), others: neighbour("respond new")},
	} {
		for _, host := range []string{"", "127.0.0.1"} {
			t.Run(c.name+" at "+host, func(t *testing.T) {
				load := func(site, others string) {
					reconfigure(t, proxy, func(o *rig.ProxyOptions) { o.Sites = fmt.Sprintf("%shttp://%s:%s {\n%s\n}", others, host, port, site) })
				}
				load(c.before, "")
				f := open(asUser(t.Context(), "ann"), t, rig.Conn(t, addr), wholePrefix(0)).read()
				load(c.after, c.others)
				if c.ends {
					f.requireUnavailable().requireStartOf(t, history(t, direct, f.from))
				} else {
					f.advance()
					f.requireAll(direct)
				}
			})
		}
	}
}

func TestAStreamEndsWhenAPasswordFileChanges(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "hash")
	require.NoError(t, os.WriteFile(file, secretHash(), 0o600))
	proxy, direct := proxied(t, rig.ProxyOptions{Site: "basic_auth /etcdserverpb.* {\nann {file." + file + "}\n}", NoWait: true})
	write(t, direct)
	for _, site := range []string{proxy.Options.Site, "basic_auth {\nann {file." + file + "}\n}"} {
		reconfigure(t, proxy, func(o *rig.ProxyOptions) { o.Site = site })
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
