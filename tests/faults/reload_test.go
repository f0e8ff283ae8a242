package faults

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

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
		proxy.Change(func(o *rig.ProxyOptions) { o.Handler = fmt.Sprintf("progress_interval %dm", 10+i) })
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

	proxy.Change(func(o *rig.ProxyOptions) { o.Endpoints = []string{etcd.Addr} })
	rig.Eventually(t, "the new endpoint to be used", func() bool { return strings.Contains(proxy.Log(), "http://"+etcd.Addr) })
	old.Cut()
	w.advance()
	f.requireAll(etcd.Client())
	require.Equal(t, 1, strings.Count(proxy.Log(), "seeding the mirror"))
}

func TestChangedCredentialsTakeEffectWithoutAReseed(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4")
	admin := etcd.Client()
	for _, user := range []string{"old", "new"} {
		rig.AddUser(t, admin, rig.NewUser(user, "secret"))
		rig.Must(t)(admin.UserGrantRole(rig.Bounded(t), user, "root"))
	}
	rig.EnableAuth(t, admin, "secret")
	root := rig.ClientWith(t, clientv3.Config{Endpoints: []string{etcd.Addr}, Username: "root", Password: "secret"})
	login, err := root.Authenticate(rig.Bounded(t), "root", "secret")
	require.NoError(t, err)
	asRoot := metadata.AppendToOutgoingContext(t.Context(), "token", login.Token)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "username old\npassword secret"})
	f := open(asRoot, t, rig.Conn(t, proxy.Addr), wholePrefix(0)).read()
	write(t, root)

	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster = "username new\npassword secret" })
	rig.Eventually(t, "a new connection", func() bool { return strings.Count(proxy.Log(), "using a member") == 2 })
	_, err = root.UserDelete(rig.Bounded(t), "old")
	require.NoError(t, err)
	f.requireAll(root)

	// With a wrong password the mirror stops, so its streams must not stay open.
	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster = "username new\npassword wrong" })
	require.ErrorContains(t, f.requireUnavailable().err, "caddy etcd status")
	awaitReason(t, proxy, `password of user "new"`)
	require.False(t, proxy.Ready())
	proxy.Change(func(o *rig.ProxyOptions) { o.Cluster = "username new\npassword secret" })
	proxy.WaitReady()
	open(asRoot, t, rig.Conn(t, proxy.Addr), wholePrefix(f.from)).read().requireAll(root)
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
		status, err := client.Status(rig.Bounded(t), proxy.Addr)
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
	awaitStatus(t, proxy, "a ready voter", func(s proxyStatus) bool { return s.Ready && s.Role == "voter" })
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
