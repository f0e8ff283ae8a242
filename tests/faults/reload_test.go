package faults

import (
	"context"
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// wrapped puts the handlers that wrap the response writer before the proxy.
const wrapped = "log {\noutput discard\n}\nencode gzip"

func TestAHundredReloadsDropNothingAndLeakNothing(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{Site: wrapped})
	followers := []*follower{follow(t, proxy.Addr)}
	write(t, direct)
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	baseline := proxy.Metric("go_goroutines")
	require.Positive(t, baseline)

	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	for i := range 100 {
		reconfigure(t, proxy, func(o *rig.ProxyOptions) { o.Handler = fmt.Sprintf("progress_interval %dm", 10+i) })
		if i%10 == 0 {
			followers = append(followers, open(ctx, t, rig.Conn(t, proxy.Addr), wholePrefix(followers[0].from)).read())
			followers[0].advance()
		}
	}
	want := history(t, direct, followers[0].from)
	for _, f := range followers {
		f.requireEvents(want)
	}
	require.Equal(t, 1, strings.Count(proxy.Log(), "seeding the mirror"))
	require.Equal(t, 1, strings.Count(proxy.Log(), "using a member"))
	require.EqualValues(t, len(followers), proxy.Metric("caddy_etcd_watches"))

	hangUp()
	// The slack is for goroutines that live only while a write is delivered.
	rig.Eventually(t, "the goroutines of old configs to end", func() bool { return proxy.Metric("go_goroutines") <= baseline+3 })
}

func TestChangedEndpointsTakeEffectWithoutAReseed(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t)
	proxy, old := linked(t, etcd)
	f := follow(t, proxy.Addr)
	w := write(t, rig.Client(t, proxy.Addr))

	reconfigure(t, proxy, func(o *rig.ProxyOptions) { o.Endpoints = []string{etcd.Addr} })
	rig.Eventually(t, "the new endpoint to be used", func() bool { return strings.Contains(proxy.Log(), "http://"+etcd.Addr) })
	old.Cut()
	w.advance()
	f.requireAll(etcd.Client())
	require.Equal(t, 1, strings.Count(proxy.Log(), "seeding the mirror"))
}

func TestAFailedReloadChangesNothing(t *testing.T) {
	t.Parallel()
	proxy, direct := proxied(t, rig.ProxyOptions{})
	elsewhere := rig.StartEtcd(t)
	f := follow(t, proxy.Addr)
	write(t, direct)

	taken, err := net.Listen("tcp", rig.Addr(t))
	require.NoError(t, err)
	defer func() { require.NoError(t, taken.Close()) }()
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))

	for cause, bad := range map[string]rig.ProxyOptions{
		"no etcd cluster named":  {Sites: "http://" + rig.Addr(t) + " {\netcd_proxy {\ncluster absent\n}\n}"},
		"address already in use": {Sites: siteSaying(taken.Addr().String(), "never")},
		"not a directory":        {Global: "etcd second {\nembedded {\ndata_dir " + file + "/data\n}\n}"},
	} {
		bad.Endpoints, bad.Handler = []string{elsewhere.Addr}, "read_only"
		// Caddy starts apps, and an app's servers, in any order.
		for range 5 {
			require.ErrorContains(t, proxy.Reconfigure(bad), cause)
		}
		f.requireAll(direct)
		for range 5 {
			fill(t, rig.Client(t, proxy.Addr), 1, 0)
		}
		follow(t, proxy.Addr).requireAll(direct)
		require.True(t, statusOf(t, proxy).Ready)
		require.EqualValues(t, 1, proxy.Metric("caddy_etcd_ready"))
	}
	require.Equal(t, 1, strings.Count(proxy.Log(), "using a member"))
	require.NoError(t, proxy.Stop())
	f.requireUnavailable()
}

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

func TestRemovingTheClusterEndsStreamsAndRemovesTheMirror(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	proxy, direct := proxied(t, rig.ProxyOptions{Cluster: "mirror_dir " + dir})
	f := follow(t, proxy.Addr)
	write(t, direct)

	require.NoError(t, proxy.Reload(rig.Config{Sites: siteSaying(proxy.Addr, "plain")}))
	f.requireUnavailable().requireStartOf(t, history(t, direct, f.from))
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)

	require.NoError(t, proxy.Reconfigure(proxy.Options))
	open(t.Context(), t, rig.Conn(t, proxy.Addr), wholePrefix(f.from)).read().requireAll(direct)
}

func TestAnEmbeddedMemberSurvivesReloads(t *testing.T) {
	t.Parallel()
	proxy := rig.StartProxy(t, rig.ProxyOptions{Cluster: "embedded"})
	client := rig.Client(t, proxy.Addr)
	f := open(clientv3.WithRequireLeader(t.Context()), t, rig.Conn(t, proxy.Addr), wholePrefix(0)).read()
	w := write(t, client)
	term := func() uint64 {
		status, err := client.Status(bounded(t), proxy.Addr)
		require.NoError(t, err)
		return status.RaftTerm
	}
	before := term()

	for range 5 {
		require.NoError(t, proxy.Reconfigure(proxy.Options))
		require.Error(t, proxy.Reconfigure(rig.ProxyOptions{Cluster: "embedded", Handler: "cluster absent"}))
		w.advance()
	}
	w.stop()
	require.Equal(t, before, term(), "a restart would have begun a new term")
	awaitStatus(t, proxy, "a ready voter", func(s cluster.Status) bool { return s.Ready && s.Role == "voter" })
	want := history(t, client, f.from)
	f.requireEvents(want)
	require.Equal(t, int64(len(revisions(want)))-1, w.acknowledged.Load(), "a write was lost, or its reply")

	requirePromptExit(t, proxy)
	proxy.Restart()
	open(t.Context(), t, rig.Conn(t, proxy.Addr), wholePrefix(f.from)).read().requireEvents(want)
}

func revisions(events []event) map[int64]bool {
	revs := map[int64]bool{}
	for _, e := range events {
		revs[e.Rev] = true
	}
	return revs
}
