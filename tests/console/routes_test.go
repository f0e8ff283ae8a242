package console

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestItWorksUnderAPrefixAndLeavesOtherPathsAlone(t *testing.T) {
	t.Parallel()
	mounts := []struct{ directives, base, addr string }{
		{directives: "etcd_console"},
		{directives: "etcd_console /x/*", base: "/x"},
		{directives: "etcd_console /Some/Where*", base: "/Some/Where"},
		{directives: "handle /x* {\netcd_console\n}", base: "/x"},
		{directives: "handle_path /x/* {\netcd_console\n}", base: "/x"},
		{directives: "handle_path /api* {\netcd_console\n}", base: "/api"},
		{directives: "handle_path /x/* {\netcd_console /y*\n}", base: "/x/y"},
		{directives: "handle /x/* {\netcd_console /x/y*\n}", base: "/x/y"},
		{directives: "@ops path_regexp ^/o+ps\nhandle @ops {\nuri strip_prefix /ops\netcd_console\n}", base: "/ops"},
		{directives: "handle /x* {\nuri strip_prefix /y\netcd_console\n}", base: "/x"},
		{directives: "invoke /x* named", base: "/x"},
	}
	sites := "&(named) {\netcd_console\n}\n"
	for i := range mounts {
		mounts[i].addr = rig.Addr(t)
		sites += siteAt("http", mounts[i].addr, mounts[i].directives+"\nrespond next 418")
	}
	w := start(t, false, rig.ProxyOptions{Sites: sites})
	tickets := links(t, w.proxy)
	for _, m := range mounts {
		v := visit(t, "http://"+m.addr+m.base)
		require.Equal(t, http.StatusNoContent, v.enter(tickets[strings.ToLower(v.base)+"/"]).status, "%s, among %q", m.directives, tickets)
		v.expect(http.StatusOK, static...)
		v.expect(http.StatusOK, gated...)
		require.Contains(t, v.get("/").body, "<title>etcd console", m.directives)
		v.expect(http.StatusTeapot, "/other", "/other/", "/other/api/session", "/api/other", "/assets/other.js")
		require.Equal(t, http.StatusTeapot, v.post("/").status)
		if bare := v.get(""); m.base != "" && !strings.Contains(m.directives, m.base+"/*") {
			require.Equal(t, http.StatusFound, bare.status, m.directives)
			from, err := url.Parse(v.base)
			require.NoError(t, err)
			to, err := from.Parse(bare.header.Get("Location"))
			require.NoError(t, err)
			require.Equal(t, v.base+"/", to.String())
		}
	}

	beside := w.entered()
	beside.expect(http.StatusOK, gated...)
	require.Contains(t, beside.get("/version").body, "etcdserver")
	_, err := rig.Client(t, w.proxy.Addr).Get(t.Context(), "/a/1")
	require.NoError(t, err)
}

func TestEveryAnswerIsLockedDown(t *testing.T) {
	t.Parallel()
	v := start(t, false, rig.ProxyOptions{}).entered()
	for _, path := range slices.Concat(static, gated, []string{"/api/tail", "/api/key"}) {
		header := v.get(path).header
		require.Contains(t, header.Get("Content-Security-Policy"), "frame-ancestors 'none'", path)
		require.NotContains(t, header.Get("Content-Security-Policy"), "unsafe", path)
		require.Equal(t, "nosniff", header.Get("X-Content-Type-Options"), path)
		require.Equal(t, strings.HasPrefix(path, "/api/"), strings.Contains(header.Get("Cache-Control"), "no-store"), path)
	}
	v.with("If-None-Match", v.get("/assets/main.js").header.Get("ETag")).expect(http.StatusNotModified, "/assets/main.js")
	v.expect(http.StatusBadRequest, "/api/key", "/api/key?key=a&revision=-1", "/api/history?key=a&revision=x", "/api/keys?prefix=%zz",
		"/api/clients?order=shoes", "/api/keys?prefix="+strings.Repeat("k", 5000))
}

func TestAKeyOfAnyBytesCanBeFoundAndRead(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	keys := []string{"/k/\xff", `/k/\xff`, "/k/a b+c&d=e#f%41;", "/k/\x00", "/k/…"}
	for _, key := range keys {
		rig.Put(t, w.admin, key, key)
	}
	rig.Put(t, w.admin, "/long/"+strings.Repeat("k", 5000), "")
	rig.Put(t, w.admin, "/large", strings.Repeat("v", 1<<20))
	v := w.entered()
	v.await(http.StatusOK, "/api/key?key=/large")

	value := func(key string) (r row) {
		require.NoError(t, json.Unmarshal([]byte(v.get("/api/key?key="+key).body), &r))
		return r
	}
	var values []string
	for _, key := range v.list("/api/keys?prefix=/k/").prefixes() {
		values = append(values, string(value(key).Value))
	}
	require.ElementsMatch(t, keys, values)
	require.Equal(t, []string{"/long/" + strings.Repeat("k", 4090) + "…"}, v.list("/api/keys?prefix=/long/").prefixes())
	require.Equal(t, 1<<20, value("/large").Size)
	require.Len(t, value("/large").Value, 256<<10)
}

func TestHistoryIsPagedThroughEarlierLives(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	var want []row
	for i := range 50 {
		change := row{Value: fmt.Append(nil, i%10), Size: 1}
		if i%7 == 6 {
			resp, err := w.admin.Delete(t.Context(), "/h")
			require.NoError(t, err)
			change = row{Revision: resp.Header.Revision, Deleted: true}
		} else {
			change.Revision = rig.Put(t, w.admin, "/h", string(change.Value))
		}
		rig.Put(t, w.admin, "/other", "")
		want = append([]row{change}, want...)
	}
	v := w.entered()
	v.await(http.StatusOK, fmt.Sprint("/api/key?key=/h&revision=", want[0].Revision))
	history := func() []row {
		page := v.list("/api/history?key=/h")
		require.LessOrEqual(t, len(page.Rows), 20)
		rows := page.Rows
		for page.Next != 0 {
			page = v.list(fmt.Sprint("/api/history?key=/h&revision=", page.Next))
			rows = append(rows, page.Rows...)
		}
		return rows
	}
	require.Equal(t, want, history())
	v.expect(http.StatusNotFound, fmt.Sprint("/api/key?key=/h&revision=", want[1].Revision), "/api/key?key=/h&revision=9999")

	_, err := w.admin.Compact(t.Context(), want[30].Revision)
	require.NoError(t, err)
	v.await(http.StatusGone, fmt.Sprint("/api/key?key=/h&revision=", want[31].Revision))
	require.Equal(t, want[:31], history())
}

func TestTailsAreBounded(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	v := w.entered()
	open := v.tail("/t/")
	puts := make([]clientv3.Op, 120)
	for i := range puts {
		puts[i] = clientv3.OpPut(fmt.Sprint("/t/", i), strings.Repeat("v", 1000))
	}
	_, err := w.admin.Txn(t.Context()).Then(puts...).Commit()
	require.NoError(t, err)
	line := open.next()
	require.Len(t, line.Changes, 50)
	require.Equal(t, 70, line.Skipped)
	require.Len(t, line.Changes[0].Value, 256)
	require.Equal(t, 1000, line.Changes[0].Size)

	for range 7 {
		v.tail("")
	}
	v.expect(http.StatusTooManyRequests, "/api/tail")
	open.close()
	v.await(http.StatusOK, "/api/tail")
}

func TestATailOutlastsAReloadButNotANewGuard(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	open := w.entered().tail("/t/")
	options := w.proxy.Options
	require.NoError(t, w.proxy.Reconfigure(options))
	rig.Put(t, w.admin, "/t/1", "")
	open.expectKey("/t/1")

	guard, _ := basicAuth(t)
	options.Site += "\n" + guard
	require.NoError(t, w.proxy.Reconfigure(options))
	require.False(t, open.lines.Scan())
	require.NotErrorIs(t, open.lines.Err(), context.DeadlineExceeded)
}

func TestATailEndsWhenTheHistoryIsReplaced(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{})
	open := w.entered().tail("")
	w.etcd.Kill()
	w.etcd.DataDir = t.TempDir()
	w.etcd.Start()
	open.expectEnd(http.StatusServiceUnavailable)
}

func TestAKeyOutsideTheMirrorIsNotCalledMissing(t *testing.T) {
	t.Parallel()
	w := start(t, false, rig.ProxyOptions{Cluster: "mirror_prefix /a/"})
	v := w.entered()
	tail := v.tail("")
	rig.Put(t, w.admin, "/b/1", "outside")
	rig.Put(t, w.admin, "/a/2", "inside")
	tail.expectKey("/a/2")
	v.expect(http.StatusUnprocessableEntity, "/api/key?key=/b/1", "/api/history?key=/b/1", "/api/tail?prefix=/b/")
	v.awaitText("/api/session", `"partial":true`)
}
