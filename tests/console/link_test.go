package console

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestWithAuthOffOnlyALinkLetsAVisitorIn(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{Global: "debug", Site: "log"})
	v := w.visitor()
	v.await(http.StatusForbidden, "/api/session")
	v.expect(http.StatusOK, static...)
	v.expect(http.StatusForbidden, slices.Concat(gated, keyed)...)
	require.Contains(t, v.get("/api/keys").body, "caddy etcd console")
	require.Equal(t, http.StatusForbidden, v.post("/api/disconnect?client=ip:127.0.0.1").status)
	require.Equal(t, http.StatusConflict, v.login("root", password).status)
	require.Equal(t, http.StatusForbidden, v.enter("").status)
	require.Equal(t, http.StatusBadRequest, v.enter(strings.Repeat("x", 5000)).status)

	ticket := links(t, w.proxy)[v.base+"/"]
	require.NoError(t, w.proxy.Reconfigure(w.proxy.Options))
	require.Equal(t, http.StatusNoContent, v.enter(ticket).status)
	pass := v.cookie()
	require.Equal(t, http.StatusForbidden, w.visitor().enter(ticket).status)
	w.visitor().with("Cookie", pass.Name+"="+ticket).expect(http.StatusForbidden, gated...)
	require.NoError(t, w.proxy.Reconfigure(w.proxy.Options))
	v.expect(http.StatusOK, slices.Concat(gated, keyed)...)

	open := v.tail("")
	require.Equal(t, http.StatusNoContent, v.post("/api/logout").status)
	open.expectEnd(http.StatusForbidden)
	w.visitor().with("Cookie", pass.String()).expect(http.StatusForbidden, gated...)
	rig.Eventually(t, "the access log", func() bool { return strings.Contains(w.proxy.Log(), "/api/logout") })
	require.NotContains(t, w.proxy.Log(), ticket)
	require.NotContains(t, w.proxy.Log(), pass.Value)

	v.enterBy(w.proxy)
	w.proxy.Restart()
	v.await(http.StatusForbidden, "/api/session")
}

// These are the README's first steps, on free ports.
func TestTheExampleLeadsIntoItsConsole(t *testing.T) {
	t.Parallel()
	example, err := os.ReadFile(filepath.Join(rig.Root(t), "Caddyfile.example"))
	require.NoError(t, err)
	config := regexp.MustCompile(`(?m)^http://:\d+`).ReplaceAllFunc(example, func([]byte) []byte { return []byte("http://:" + rig.Port(rig.Addr(t))) })
	home, caddy := t.TempDir(), rig.Binary(t, "caddy")
	path := filepath.Join(home, "Caddyfile")
	require.NoError(t, os.WriteFile(path, config, 0o600))
	env := []string{"CADDY_ADMIN=" + rig.Addr(t), "XDG_DATA_HOME=" + home, "XDG_CONFIG_HOME=" + home}
	rig.Start(t, "caddy", env, caddy, "run", "--config", path)

	var link []byte
	rig.Eventually(t, "a link", func() bool {
		cmd := exec.CommandContext(t.Context(), caddy, "etcd", "console")
		cmd.Env = env
		link, err = cmd.Output()
		return err == nil
	})
	page, ticket, _ := strings.Cut(strings.TrimSpace(string(link)), "/#ticket=")
	v := visit(t, page)
	require.Equal(t, http.StatusNoContent, v.enter(ticket).status)
	v.awaitText("/api/overview", `"ready":true`)
}

func TestTheCommandFindsEveryConsole(t *testing.T) {
	t.Parallel()
	port := func() string { return rig.Port(rig.Addr(t)) }
	named, secure, wild, other := port(), port(), port(), port()
	server, socket := rig.NewAuthority(t).Issue("server"), filepath.Join(t.TempDir(), "s")
	away := rig.Addr(t)
	options := rig.ProxyOptions{Endpoints: []string{away}, Global: "etcd other {\nendpoints " + away + "\n}", NoWait: true}
	proxy := rig.StartProxy(t, options)
	out, err := proxy.Command(t.Context(), "console").CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(out), "add a site with etcd_console")

	options.Sites = fmt.Sprintf("http://%s:%s {\netcd_console /ops/*\n}\n", remoteHost, named) +
		fmt.Sprintf("https://localhost:%s {\ntls %s %s\netcd_console\n}\n", secure, server.Cert, server.Key) +
		fmt.Sprintf("http://*.example:%s {\netcd_console\n}\n", wild) +
		fmt.Sprintf("http://:%s {\nbind unix/%s\netcd_console\n}\n", port(), socket) +
		fmt.Sprintf("http://:%s {\netcd_console {\ncluster other\n}\n}\n", other)
	require.NoError(t, proxy.Reconfigure(options))
	otherPage, namedPage := "http://127.0.0.1:"+other+"/", "http://"+remoteHost+":"+named+"/ops/"
	all := []string{namedPage, "https://localhost:" + secure + "/", "http://console.example:" + wild + "/", "http://localhost/", otherPage}
	pages := func(flags ...string) []string { return slices.Collect(maps.Keys(links(t, proxy, flags...))) }
	require.ElementsMatch(t, all, pages())
	require.Equal(t, []string{otherPage}, pages("--cluster", "other"))
	require.Contains(t, proxy.Run("console", "--json"), fmt.Sprintf(`"socket": %q`, socket))
	require.Error(t, proxy.Command(t.Context(), "console", "--cluster", "none").Run())

	// A link is for one cluster.
	tickets, v := links(t, proxy), visit(t, strings.TrimSuffix(otherPage, "/"))
	require.Equal(t, http.StatusForbidden, v.enter(tickets[namedPage]).status)
	require.Equal(t, http.StatusNoContent, v.enter(tickets[otherPage]).status)

	// This config is provisioned, and then fails on a port that is taken.
	taken := httptest.NewServer(http.NotFoundHandler())
	defer taken.Close()
	options.Sites = siteAt("http", taken.Listener.Addr().String(), "etcd_console")
	require.Error(t, proxy.Reconfigure(options))
	require.ElementsMatch(t, all, pages())
}
